"""Two gloo processes hold a model's shards, beside one that holds it whole.

As a script, with the arguments RANK and FOLDER, it is one of the two, and runs every case.
"""

import copy
import json
import sys
import traceback
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qgemm
from qgemm._core.formats import SCHEMES
from qgemm.nn import Experts, Linear, dequantize_model, quantize_model
from tests.support.processes import run_two

SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "initializer_range": 0.05}
TOKENS = torch.arange(14).view(2, 7) * 5 % 64
CASES = {}


def cases(*rows):
    def register(function):
        CASES.update({"-".join((function.__name__, *row)): (function, row) for row in rows})

    return register


def build(kind):
    torch.manual_seed(0)
    options = {
        "llama": {"attention_bias": True, "mlp_bias": True},
        "mixtral": {"num_local_experts": 4},
        "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 256, "head_dim": 64},
    }
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    return model


def assert_near(result, expected, share):
    assert (result - expected).norm() <= share * expected.norm()


def tolerance(format):
    """The codes are the same. A rank's share of a token gets its own scale, or its own rounding."""
    return 0.01 if SCHEMES[format].activation is None else 0.08


def logits_and_gradient(model):
    embeddings = torch.randn(2, 7, 256, generator=torch.Generator().manual_seed(0))
    logits = model(inputs_embeds=embeddings.requires_grad_()).logits
    return logits.detach(), torch.autograd.grad(logits.square().sum(), embeddings)[0]


def assert_agrees(model, whole, format):
    layers = [each for each in model.modules() if isinstance(each, Linear | Experts)]
    assert len(layers) == sum(isinstance(each, Linear | Experts) for each in whole.modules())
    for codes in (t for each in layers for name, t in each.named_buffers() if name.endswith("ht")):
        assert 2 * codes.to_local().numel() == codes.numel()
    with torch.no_grad():
        assert_near(model(TOKENS).logits, whole(TOKENS).logits, tolerance(format))
    for ours, theirs in zip(logits_and_gradient(model), logits_and_gradient(whole), strict=True):
        assert_near(ours, theirs, 2 * tolerance(format))


def parallelize(model, mesh):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan["self_attn.o_proj"] = RowwiseParallel()
    if model.config.model_type == "llama":
        plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
        plan["mlp.down_proj"] = RowwiseParallel()
    else:
        plan["mlp.experts"] = qgemm.nn.ExpertParallel()
    parallelize_module(model.model.layers[0], mesh, plan)
    return model


@cases(
    *(
        (k, f, o)
        for k in ("llama", "mixtral")
        for f in ("fp8", "w4a16")
        for o in ("before", "after")
    )
)
def torchs_styles(mesh, folder, kind, format, order):
    if order == "before":
        model = parallelize(build(kind), mesh)
        assert_near(model(TOKENS).logits, build(kind)(TOKENS).logits, 1e-5)
        quantize_model(model, format)
    else:
        model = parallelize(quantize_model(build(kind), format, fuse=format == "w4a16"), mesh)
    whole = quantize_model(build(kind), format)
    assert_agrees(model, whole, format)
    with torch.no_grad():
        logits = dequantize_model(model)(TOKENS).logits
        assert_near(logits, dequantize_model(whole)(TOKENS).logits, 1e-5)


@cases(("llama", "fp8_block"), ("mixtral", "int8"), ("mixtral", "mxfp4"), ("llama4_text", "w8a16"))
def transformers_plans(mesh, folder, kind, format):
    has_ep_size = hasattr(transformers.distributed.DistributedConfig, "ep_size")  # 5.17 has none
    options = {"tp_size": 2} | ({"ep_size": 2} if kind == "mixtral" and has_ep_size else {})
    config = transformers.distributed.DistributedConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / kind, distributed_config=config
    )
    assert_agrees(quantize_model(model, format), quantize_model(build(kind), format), format)


def mlp(format, inner, seed=0):
    torch.manual_seed(seed)
    return quantize_model(nn.Sequential(nn.Linear(64, inner), nn.Linear(inner, 32)), format)


def split(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


@cases(
    *((format, "512") for format in SCHEMES),
    *((f, "328") for f in ("fp8_block", "w4a16", "fp8_sparse")),
    ("nvfp4", "prepacked"),
)
def every_format(mesh, folder, format, inner):
    """At 328 a shard would end inside a block. Sharded state is saved, and loads whole or not."""
    qgemm._ops.prepacked.ON_EVERY_DEVICE = inner == "prepacked"
    path, inner = folder / f"{format}{inner}", int(inner) if inner.isdigit() else 512
    whole, model, x = mlp(format, inner), split(mlp(format, inner), mesh), torch.randn(5, 64)
    assert_near(model(x), whole(x), tolerance(format))
    assert torch.equal(model[1].weight, whole[1].weight)
    assert all(isinstance(tensor, DTensor) for tensor in model.state_dict().values())
    checkpoint.save(model.state_dict(), checkpoint_id=path)
    for source, other in (
        (whole, mlp(format, inner, 1)),
        (model, split(mlp(format, inner, 1), mesh)),
    ):
        checkpoint.load(state := other.state_dict(), checkpoint_id=path)
        other.load_state_dict(state)
        assert torch.equal(other(x), source(x))
    assert_near(model.bfloat16()(x.bfloat16()), whole(x), 2 * tolerance(format))
    qgemm._ops.prepacked.ON_EVERY_DEVICE = False


@cases(())
def a_write_to_a_sharded_weight_is_kept(mesh, folder):
    whole, model, x = mlp("w8a16", 64), split(mlp("w8a16", 64), mesh), torch.randn(5, 64)
    for each in whole, model:
        each[0].weight.data += 0.1
        each[1].weight.data = torch.eye(32, 64)
    assert_near(model(x), whole(x), 0.01)


@cases(("llama", "fp8"), ("mixtral", "w4a16"))
def fsdp_trains_lora_around_frozen_layers(mesh, folder, kind, format):
    config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    whole = peft.get_peft_model(quantize_model(build(kind), format), config)
    model = copy.deepcopy(whole)
    fully_shard(model.base_model.model.model.layers[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    own = TOKENS[mesh.get_rank()][None]
    model(own, labels=own).loss.backward()
    for row in TOKENS[:, None]:
        (whole(row, labels=row).loss / 2).backward()
    pairs = zip(model.parameters(), whole.parameters(), strict=True)
    trained = [(ours.grad, theirs.grad) for ours, theirs in pairs if theirs.requires_grad]
    assert len(trained) == 4
    for ours, theirs in trained:
        assert_near(ours.full_tensor(), theirs, 1e-4)


@cases(())
def quantizing_under_fsdp_is_refused(mesh, folder):
    with pytest.raises(ValueError, match=r"model\.0 is under FSDP"):
        quantize_model(fully_shard(nn.Sequential(nn.Linear(8, 8)), mesh=mesh))


def work(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh, errors = init_device_mesh("cpu", (2,)), {}
    for name, (function, row) in CASES.items():
        try:
            function(mesh, folder, *row)
        except Exception:
            errors[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(errors))
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    for kind in "llama", "mixtral", "llama4_text":
        build(kind).save_pretrained(folder / kind)
    run_two(lambda rank: ["-m", __name__, str(rank), str(folder)])
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_agree_with_one(errors, case):
    for each in errors:
        assert case not in each, each[case]


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
