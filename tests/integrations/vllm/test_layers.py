"""vLLM picks qgemm's classes for its own checkpoints, and they give the checkpoints' values."""

import pytest
import torch
from safetensors.torch import load_file

from qgemm._core import invariance
from tests.integrations.vllm import checks, host
from tests.integrations.vllm.checkpoints import EXPERTS, FORMATS, write

WITH_EXPERTS = [name for name, format in FORMATS.items() if format.has_experts]


def start(tmp_path, model, name, **options):
    (folder := tmp_path / name).mkdir()
    oracle = write(folder, model, FORMATS[name])
    return host.Engine(folder, **options), oracle


def held_bytes(model):
    storages = (each.untyped_storage() for each in model.parameters())
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.parametrize("name", FORMATS)
def test_linear_layers(tmp_path, name):
    with host.logged() as lines:
        engine, oracle = start(tmp_path, "llama", name)
    assert engine.served() == (True, False)
    assert lines == [f"qgemm serves {FORMATS[name].name} linear layers."]
    checks.check_linears(engine, oracle)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts(tmp_path, name):
    with host.logged() as lines:
        engine, oracle = start(tmp_path, "moe", name)
    format = FORMATS[name]
    assert engine.served() == (True, True)
    assert lines == [f"qgemm serves {format.name} linear layers, {format.name} experts."]
    checks.check_hidden_states(engine, oracle, format)
    checks.check_experts(engine, oracle, format)

    stored = load_file(tmp_path / name / "model.safetensors")
    rows = sum(each.numel() // each.shape[-1] for each in oracle.parameters())
    # Beyond the file, each row may have a float32 scale, and each zero point a scale's 16 bits.
    zeros = sum(each.nbytes for key, each in stored.items() if "zero" in key)
    whole_rows = 2 * rows * name.endswith("a16_channel")
    most = sum(each.nbytes for each in stored.values()) + 4 * rows + 4 * zeros + whole_rows
    assert held_bytes(engine.model) <= most


@pytest.mark.parametrize("name", ["w4a16", "w8a16", "mxfp4"])
def test_a_linear_layer_takes_only_the_bytes_of_its_codes_and_scales(tmp_path, name):
    engine, _ = start(tmp_path, "llama", name)
    stored = load_file(tmp_path / name / "model.safetensors")
    needed = sum(each.nbytes for key, each in stored.items() if ".0.mlp.down_proj" in key)
    assert held_bytes(engine.model.model.layers[0].mlp.down_proj) == needed + 4


@pytest.mark.parametrize("name", ["w4a16", "w8a16", "mxfp4"])
def test_experts_take_only_the_bytes_of_their_codes_and_scales(tmp_path, name):
    engine, _ = start(tmp_path, "moe", name)
    stored = load_file(tmp_path / name / "model.safetensors")
    own = [t for key, t in stored.items() if ".0.mlp.experts" in key]
    needed = sum(each.nbytes for each in own if each.dim() == 2)
    layer = engine.model.model.layers[0].mlp.experts.routed_experts
    assert needed <= held_bytes(layer) <= needed + 32 * EXPERTS  # vLLM keeps each one's shape


@pytest.mark.parametrize("name", ["fp8", "w4a16", "mxfp4", "w8a16"])
@pytest.mark.parametrize(("model", "dtype"), [("moe", "float16"), ("shared", "bfloat16")])
def test_float16_and_shared_experts(tmp_path, name, model, dtype):
    engine, oracle = start(tmp_path, model, name, dtype=dtype)
    assert engine.served() == (True, True)
    checks.check_hidden_states(engine, oracle, FORMATS[name])


@pytest.mark.parametrize("name", ["fp8", "w4a16", "nvfp4", "nvfp4a16", "mxfp4", "w8a16_fp8"])
def test_it_follows_vllms_batch_invariance(tmp_path, monkeypatch, name):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with host.logged() as lines, host.engine._invariance:
        engine, _ = start(tmp_path, "llama", name)
        assert invariance.is_on() and lines[0].endswith("layers, batch-invariant.")
        mlp, x = engine.model.model.layers[0].mlp, torch.randn(70, 256).bfloat16()
        assert torch.equal(engine.call(mlp, x)[:1], engine.call(mlp, x[:1]))


@pytest.mark.parametrize("name", ["mxfp4", "w4a8", *{"gptq_reordered"} & set(FORMATS)])
def test_dummy_weights_load(tmp_path, name):
    engine, _ = start(tmp_path, "moe", name, load_format="dummy")
    assert engine.served() == (True, True)
    assert engine.hidden_states(torch.arange(3)).shape == (3, 256)


def test_an_activation_order_with_uneven_groups_is_refused():
    from qgemm._integrations.vllm.packing import Integers

    integers, g_idx = Integers(4, 32, False, True), torch.arange(64) % 2
    assert integers.order(g_idx, False).tolist() == [*range(0, 64, 2), *range(1, 64, 2)]
    with pytest.raises(ValueError, match="g_idx must give each group 32 columns"):
        integers.order(torch.arange(64) // 33, False)


RELOADED = "fp8_by_tensor", "deepseek_block", "w4a16", "awq", "nvfp4", "mxfp4", "w4a8", "w8a16"


@pytest.mark.parametrize("name", [*RELOADED, *{"gptq_reordered"} & set(FORMATS)])
def test_reloaded_weights_land_where_graphs_read_them(tmp_path, name):
    from vllm.model_executor.model_loader import reload

    engine, _ = start(tmp_path, "moe", name)
    places = {key: each.data_ptr() for key, each in engine.model.named_parameters()}
    oracle = write(tmp_path, "moe", FORMATS[name], seed=1)
    model, config = engine.model, engine.config.model_config
    with engine.running():
        getattr(reload, "start_reload", reload.initialize_layerwise_reload)(model)
        model.load_weights(load_file(tmp_path / "model.safetensors").items())
        if hasattr(reload, "finish_reload"):
            reload.finish_reload(model, config, torch.device("cpu"))
        else:
            reload.finalize_layerwise_reload(model, config)
    assert places == {key: each.data_ptr() for key, each in engine.model.named_parameters()}
    checks.check_hidden_states(engine, oracle, FORMATS[name])
