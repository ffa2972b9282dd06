"""Checkpoints that `qgemm.hf.from_pretrained` must refuse, and what it says of them."""

import json
import os
import re
import shutil

import pytest
import safetensors.torch
import torch

import qgemm.hf
from tests.support.models.checkpoints import (
    build,
    edit_config,
    edit_tensors,
    group,
    write_fp8,
    write_mxfp4,
)

QUERY = "model.layers.0.self_attn.q_proj"
EXPERT = "model.layers.0.block_sparse_moe.experts.1.w3"
E4M3 = torch.float8_e4m3fn
MX = {"strategy": "group", "group_size": 32}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
STACK = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("fp8")
    write_fp8(build("mixtral"), path, "tensor", "weight_scale", "input_scale")
    return path


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def with_last(tensor, value):
    tensor.view(-1)[-1] = value
    return tensor


def compressed(weights=(), **changes):
    scheme = group("float", "channel", "token")
    scheme["weights"].update(weights)
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return {**config, "config_groups": {"all": scheme}, **changes}


def quark(**changes):
    weight = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", **changes}
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}}


@pytest.mark.parametrize(
    ("quantization", "cause"),
    [
        ({"quant_method": "hqq"}, "quant_method 'hqq'"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"group_size": 16}, "group_size 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"dynamic": {"+:.*mlp": {"bits": 2}}}, "dynamic.+:.*mlp.bits 2"),
        (GPTQ | {"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        (GPTQ | {"quant_method": "awq", "bits": 8}, "bits 8"),
        (GPTQ | {"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type 'mx_fp'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
        ({"quant_method": "fp8", "scale_fmt": "ue4m3"}, "scale_fmt 'ue4m3'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        (quark(dtype="fp6_e2m3"), "global_quant_config.weight.dtype 'fp6_e2m3'"),
        (quark(qscheme="per_channel", ch_axis=1), "global_quant_config.weight.ch_axis 1"),
        ({"load_in_8bit": True}, "no quant_method"),
        ({"quant_method": "fp8", "expert_dtype": "int4"}, "expert_dtype 'int4'"),
        ({"quant_method": "fp8", "weight_block_size": [0, 32]}, "weight_block_size [0, 32]"),
        ({"quant_method": "fp8", "weight_block_size": [64]}, "weight_block_size [64]"),
        (compressed(format="marlin-24"), "format 'marlin-24'"),
        (compressed(format="mxfp8-quantized"), "all.weights.strategy 'channel'"),
        (compressed(MX, format="mxfp4-pack-quantized"), "all.weights.num_bits 8"),
        (compressed(MX | {"group_size": 16}, format="mxfp8-quantized"), "group_size 16"),
        (compressed(MX | {"actorder": "group"}, format="mxfp8-quantized"), "actorder 'group'"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed({"num_bits": 6}), "all.weights.num_bits 6"),
        (
            compressed(MX | {"group_size": 48, "num_bits": 4, "type": "int"}),
            "all.weights.group_size 48",
        ),
        (compressed({"symmetric": False}), "all.weights.symmetric False"),
        (compressed({"strategy": "block", "block_structure": "64"}), "block_structure '64'"),
    ],
)
def test_another_scheme_is_named_beside_those_that_load(folder, quantization, cause):
    edit_config(folder, lambda config: config.update(quantization_config=quantization))
    (folder / "model.safetensors").unlink()  # so that nobody downloads weights for nothing
    with pytest.raises(ValueError, match=f"{re.escape(cause)}.*loads.*compressed-tensors.*'fp8'"):
        qgemm.hf.from_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": None}, "has dtype torch.float8_e4m3fn"),
        ({"quantization_config": "fp8"}, "quantization_config.*malformed"),
        ({"quantization_config": compressed(ignore=["re:("])}, "malformed"),
        ({"quantization_config": compressed(ignore=["re:.*q_proj"])}, f"{QUERY}.*ignores"),
        ({"architectures": ["Nonesuch"]}, "Nonesuch"),
        ({"architectures": {"a": 1}}, "architectures {'a': 1}"),
        ({"text_config": 3}, "text_config 3"),
        ({"transformers_weights": 3}, "transformers_weights 3"),
        ({"hidden_act": "SILU"}, "config.json.*SILU"),
        ({"vocab_size": 64.0}, "config.json.*vocab_size"),
        ({"num_hidden_layers": 2}, r"no model\.layers\.1\."),
        # Each of these would take more memory or time than any machine has.
        ({"num_hidden_layers": 10**9}, "num_hidden_layers 1000000000"),
        ({"vocab_size": 10**12}, r"(embed_tokens|lm_head)\.weight has shape"),
        ({"intermediate_size": 10**12}, r"experts\.0\.w1\.weight has shape"),
        ({"num_local_experts": 10**9}, r"gate\.weight has shape"),
        ({"transformers_weights": "../model/model.safetensors"}, "inside the model's folder"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, cause):
    edit_config(folder, lambda config: config.update(changes))
    with pytest.raises(ValueError, match=cause):
        qgemm.hf.from_pretrained(folder)


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        (f"{QUERY}.weight", None),
        (f"{QUERY}.weight", torch.ones(256, 255).to(E4M3)),
        (f"{QUERY}.weight", torch.ones(256, 256)),
        (f"{QUERY}.weight", torch.ones(256, 256, dtype=torch.int8)),
        (f"{QUERY}.weight_scale", None),
        (f"{QUERY}.weight_scale", torch.ones(1, 256)),
        (f"{QUERY}.weight_zero_point", torch.ones(1)),
        (f"{QUERY}.input_scale", None),
        *((f"{QUERY}.input_scale", torch.tensor(x)) for x in (0.0, -1.0, torch.nan, torch.inf)),
        (f"{QUERY}.input_zero_point", torch.ones(1, dtype=torch.int8)),
        (f"{QUERY}.weight_scale", torch.tensor(torch.nan)),
        (f"{QUERY}.weight_scale", torch.tensor(255, dtype=torch.uint8)),
        (f"{QUERY}.weight_scale_2", torch.ones(())),
        (f"{QUERY}.weight_g_idx", torch.arange(256)),
        (f"{QUERY}.weight", with_last(torch.ones(256, 256), torch.nan).to(E4M3)),
        (f"{EXPERT}.weight", with_last(torch.ones(128, 256), -torch.nan).to(E4M3)),
        (f"{EXPERT}.weight_scale", torch.tensor(torch.inf)),
        (f"{EXPERT}.weight_global_scale", torch.ones(())),
        ("model.layers.0.self_attn.k_scale", torch.tensor(torch.nan)),
        ("lm_head.input_scale", torch.ones(())),
        (f"{EXPERT}.weight", None),
        (f"{EXPERT}.weight", torch.ones(1, 256).to(E4M3)),
        (f"{EXPERT}.weight_scale", None),
        ("model.norm.weight", None),
        ("model.embed_tokens.weight", torch.ones(64, 256).int()),
        ("model.norm.weight", torch.ones(3)),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(folder, key, tensor):
    assert_named(folder, key, tensor)


def assert_named(folder, key, tensor):
    edit_tensors(folder, lambda t: t.pop(key) if tensor is None else t.update({key: tensor}))
    with pytest.raises(ValueError, match=re.escape(key)):
        qgemm.hf.from_pretrained(folder)


@pytest.mark.parametrize(
    ("key", "tensor"),
    [
        (f"{QUERY}.weight_packed", None),
        (f"{QUERY}.weight_packed", torch.ones(256, 256).byte()),
        (f"{QUERY}.weight_scale", None),
        (f"{QUERY}.weight_scale", torch.ones(256, 8)),
        (f"{QUERY}.weight_scale", torch.ones(256, 1).byte()),
        (f"{QUERY}.weight_scale", with_last(torch.ones(256, 8), 255).byte()),
        (f"{QUERY}.input_scale", torch.ones(())),
        (f"{STACK}.down_proj_scales", with_last(torch.ones(2, 256, 4), 255).byte()),
        (f"{EXPERT}.weight_packed", None),
        (f"{STACK}.gate_up_proj_blocks", None),
        (f"{STACK}.gate_up_proj_blocks", torch.ones(2, 256, 128).byte()),
        (f"{STACK}.down_proj_scales", None),
        (f"{STACK}.down_proj_scales", torch.ones(2, 256, 4)),
        (f"{STACK}.down_proj_bias", None),
    ],
)
def test_a_missing_or_misshapen_mxfp4_tensor_is_named(tmp_path, key, tensor):
    if key.startswith(STACK):
        write_mxfp4(build("gpt_oss"), tmp_path)
    else:
        qgemm.hf.save_pretrained(qgemm.nn.quantize_model(build("mixtral"), "mxfp4"), tmp_path)
    assert_named(tmp_path, key, tensor)


def test_packed_experts_that_cannot_run_are_refused(tmp_path, monkeypatch):
    model = build("gpt_oss")
    experts = type(model.get_submodule(STACK))
    write_mxfp4(model, tmp_path)
    # Only later releases of transformers read the gate's limit from the config.
    monkeypatch.setattr(experts, "limit", property(lambda _: 3.0, lambda *_: None), raising=False)
    with pytest.raises(ValueError, match=f"{STACK} holds experts that .* cannot run"):
        qgemm.hf.from_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match=rf"no {STACK}\.down_proj"):
        qgemm.hf.from_pretrained(tmp_path)


def test_a_tensor_that_two_files_disagree_on_is_named(tmp_path):
    (model := build("llama")).save_pretrained(tmp_path, max_shard_size="300KB")

    def put_in_each_file(values):
        for index, file in enumerate(tmp_path.glob("*.safetensors")):
            tensors = safetensors.torch.load(file.read_bytes())
            safetensors.torch.save_file(tensors | {"model.norm.weight": values(index)}, file)

    put_in_each_file(lambda index: model.model.norm.weight)
    qgemm.hf.from_pretrained(tmp_path)
    put_in_each_file(lambda index: model.model.norm.weight + index)
    with pytest.raises(ValueError, match=r"model\.norm\.weight, which another file has"):
        qgemm.hf.from_pretrained(tmp_path)


def test_dense_weights_are_never_pruned_as_they_load(original):
    with pytest.raises(ValueError, match=r"layers.0.\S+_proj is not 2:4 sparse: weight\[0, 0:4\]"):
        qgemm.hf.from_pretrained(original, "fp8_sparse")


@pytest.mark.parametrize(
    ("file", "share"), [("model.safetensors", 0), ("model.safetensors", 0.9), ("config.json", 0.5)]
)
def test_a_truncated_file_is_named(folder, file, share):
    os.truncate(folder / file, int((folder / file).stat().st_size * share))
    with pytest.raises(ValueError, match=re.escape(str(folder / file))):
        qgemm.hf.from_pretrained(folder)


@pytest.mark.parametrize("pattern", ["config.json", "*.index.json", "model-00002-*"])
def test_a_missing_file_is_named(tmp_path, pattern):
    build("llama").save_pretrained(tmp_path, max_shard_size="300KB")
    (file,) = tmp_path.glob(pattern)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=file.name):
        qgemm.hf.from_pretrained(tmp_path)


@pytest.mark.parametrize("index", ["{}", '{"weight_map": []}', '{"weight_map": {"a": 3}}'])
def test_an_index_that_names_no_files_is_named(folder, index):
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(index)
    with pytest.raises(ValueError, match=r"index\.json has no weight_map"):
        qgemm.hf.from_pretrained(folder)


@pytest.mark.parametrize("name", ["auto", "cuda:99", 1.5])
def test_a_device_that_the_machine_lacks_is_named(original, name):
    with pytest.raises(ValueError, match=f"device is {name!r}.*'cpu'"):
        qgemm.hf.from_pretrained(original, device=name)


@pytest.mark.parametrize("path", ["../{}", "inner/../../{}", "{root}/{}", "..\\{}"])
def test_an_index_may_not_leave_its_folder(folder, path):
    (folder / "inner").mkdir()
    shutil.move(folder / "model.safetensors", folder.parent)
    path = path.format("model.safetensors", root=folder.parent)
    index = {"metadata": {}, "weight_map": {"model.norm.weight": path}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match=f"{re.escape(path)}. It must be inside"):
        qgemm.hf.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("llama", f"{QUERY}.weight_scale"),
        ("llama", f"{QUERY}.scale"),
        ("mixtral", f"{EXPERT}.weight_scale_inv"),
        ("gpt_oss", f"{STACK}.down_proj_scale_inv"),
    ],
)
def test_a_scale_in_a_float_checkpoint_is_named(tmp_path, name, key):
    build(name).save_pretrained(tmp_path)
    assert_named(tmp_path, key, torch.full((1,), 0.5))


def test_bad_arguments_are_named(original):
    with pytest.raises(ValueError, match="name_or_path is None"):
        qgemm.hf.from_pretrained(None)
    with pytest.raises(ValueError, match=r"format is 'int4'.*'fp8_block'"):
        qgemm.hf.from_pretrained(original, "int4")
    with pytest.raises(ValueError, match=r"format is 'int8'.*quantized already.*'fp8'"):
        qgemm.hf.from_pretrained(original, "int8")
    with pytest.raises(FileNotFoundError, match="nowhere is not a folder"):
        qgemm.hf.from_pretrained(original / "nowhere")
