"""A tiny Flux in diffusers: the config, saves, LoRA and fused projections."""

import copy
import json
import subprocess
import sys

import diffusers
import peft
import pytest
import safetensors.torch
import torch
from diffusers import FluxTransformer2DModel as Flux

import qgemm
from qgemm._core.formats import SCHEMES
from qgemm.nn import Linear, quantize_model

SIZES = {"in_channels": 4, "num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16}
SIZES |= {"num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    torch.manual_seed(0)
    Flux(**SIZES, axes_dims_rope=[4, 4, 8]).save_pretrained(path := tmp_path_factory.mktemp("flux"))
    return path


def load(path, format, skip=(), **options):
    config = qgemm.hf.QGemmConfig(format, skip)
    return Flux.from_pretrained(path, quantization_config=config, **options)


def inputs(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = {"hidden_states": (1, 6, 4), "encoder_hidden_states": (1, 5, 32)}
    shapes |= {
        "pooled_projections": (1, 32),
        "img_ids": (6, 3),
        "txt_ids": (5, 3),
        "timestep": (1,),
    }
    return {
        name: torch.rand(shape, generator=generator).to(dtype) for name, shape in shapes.items()
    }


@torch.no_grad()
def result(model):
    return model(**inputs(model.dtype)).sample


def error(model, other):
    return (result(model) - result(other)).norm() / result(other).norm()


def formats(model):
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, torch.nn.Linear))
    return {name: getattr(layer, "format", None) for name, layer in layers}


@pytest.mark.parametrize("format", SCHEMES)
def test_it_loads_as_quantize_model_gives_it_and_its_save_is_exact(floats, format, tmp_path):
    dtype = {"torch_dtype": torch.bfloat16}
    model, whole = load(floats, format, **dtype), Flux.from_pretrained(floats, **dtype)
    count = whole.num_parameters()
    assert set(formats(model).values()) == {format}
    assert error(model, quantize_model(whole, format)) == 0
    for each in model, whole:
        each.save_pretrained(tmp_path, max_shard_size="20KB")
        again = Flux.from_pretrained(tmp_path, **dtype)
        assert (error(again, model), again.num_parameters()) == (0, count)


def test_patterns_and_a_device_map_hold_through_a_save(floats, tmp_path):
    model = load(floats, {"attn.*": "w8a16", "*": "int8"}, "*_embedder", device_map={"": "cpu"})
    assert formats(model)["x_embedder"] is None and len({*formats(model).values()}) == 3
    assert 0 < error(model, Flux.from_pretrained(floats)) < 0.03
    model.save_pretrained(tmp_path)
    again = Flux.from_pretrained(tmp_path, device_map={"": "cpu"})
    assert (formats(again), error(again, model)) == (formats(model), 0)
    assert result(again.to(torch.bfloat16)).dtype == torch.bfloat16


@pytest.mark.parametrize("format", ["fp8", "w4a16"])
def test_a_lora_trains_and_round_trips_with_the_model(floats, format, tmp_path):
    model = load(floats, format)
    model.save_pretrained(tmp_path / "model")
    base = copy.deepcopy(model)
    torch.manual_seed(0)
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v", "proj_out"]))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
    for _ in range(6):
        optimizer.zero_grad()
        model(**inputs()).sample.square().mean().backward()
        optimizer.step()
    assert result(model).norm() < 0.7 * result(base).norm()
    layers = peft.get_peft_model_state_dict(model)
    diffusers.FluxPipeline.save_lora_weights(tmp_path / "lora", transformer_lora_layers=layers)

    again = Flux.from_pretrained(tmp_path / "model")
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.FluxPipeline(scheduler, None, None, None, None, None, again)
    pipeline.load_lora_weights(tmp_path / "lora", weight_name="pytorch_lora_weights.safetensors")
    assert error(again, model) == 0
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert formats(again) == formats(base)
    assert (result(again) - result(model)).norm() < 0.3 * (result(base) - result(model)).norm()


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "w4a16", "nvfp4", "int8_sparse"])
def test_fused_projections_stay_quantized(floats, format):
    model = load(floats, format)
    before = copy.deepcopy(model)
    model.fuse_qkv_projections()
    attention = model.transformer_blocks[0].attn
    assert isinstance(attention.to_qkv, Linear) and isinstance(attention.to_added_qkv, Linear)
    # Blocks of 128 rows, and 2:4 positions, are found again for the joined weight.
    assert error(model, before) <= (0.03 if format in ("fp8_block", "int8_sparse") else 0)
    model.unfuse_qkv_projections()
    assert error(model, before) == 0


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_model_of_which_a_part_was_quantized_saves(floats, tmp_path, by_hand):
    model = copy.deepcopy(Flux.from_pretrained(floats))
    if by_hand:
        model.proj_out = Linear.from_float(model.proj_out, "fp8")
    else:
        quantize_model(model.transformer_blocks)
    model.save_pretrained(tmp_path)
    # A copy, as the last bits of torch's float GEMM depend on where a mapped weight starts.
    assert error(copy.deepcopy(Flux.from_pretrained(tmp_path)), model) == 0


def test_a_single_file_is_quantized_as_it_loads(floats):
    options = {"config": str(floats), "quantization_config": qgemm.hf.QGemmConfig("w4a16")}
    assert (
        error(Flux.from_single_file(str(floats / WEIGHTS), **options), load(floats, "w4a16")) == 0
    )


def test_a_dequantized_model_saves_as_floats(floats, tmp_path):
    model = load(floats, "w8a16")
    model.dequantize().save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert 0 < error(Flux.from_pretrained(tmp_path), Flux.from_pretrained(floats)) < 0.02


def test_a_pipeline_quantizes_its_component(floats, tmp_path):
    scheduler, model = diffusers.FlowMatchEulerDiscreteScheduler(), Flux.from_pretrained(floats)
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    diffusers.FluxPipeline(scheduler, transformer=model, **absent).save_pretrained(tmp_path)
    mapping = {"transformer": qgemm.hf.QGemmConfig("int8")}
    config = diffusers.PipelineQuantizationConfig(quant_mapping=mapping)
    pipeline = diffusers.FluxPipeline.from_pretrained(
        tmp_path, quantization_config=config, **absent
    )
    assert error(pipeline.transformer, quantize_model(model, "int8")) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("proj_out.weight_scale"), "has no proj_out.weight_scale"),
        (
            lambda s: s.update({"proj_out.weight": s["proj_out.weight"][1:]}),
            "proj_out does not fit",
        ),
    ],
)
def test_a_damaged_save_is_refused(floats, tmp_path, change, message):
    load(floats, "int8").save_pretrained(tmp_path)
    change(state := safetensors.torch.load((tmp_path / WEIGHTS).read_bytes()))
    safetensors.torch.save_file(state, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=message):
        Flux.from_pretrained(tmp_path)


def test_importing_qgemm_is_enough_to_open_a_save(floats, tmp_path):
    load(floats, "int8").save_pretrained(tmp_path)
    program = (
        "import sys, qgemm; assert 'diffusers' not in sys.modules; import diffusers;"
        "print(diffusers.FluxTransformer2DModel.from_pretrained(sys.argv[1]).proj_out.format)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "int8\n"
