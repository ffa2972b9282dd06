"""What qgemm cannot serve exactly stays with vLLM, and the log says why."""

import functools
import json
import subprocess
import sys

import pytest

from qgemm._integrations import vllm as plugin
from tests.integrations.vllm import checkpoints, host
from tests.integrations.vllm.checkpoints import FORMATS, write


def build(folder, model, format, **options):
    write(folder, model, format)
    with host.logged() as lines:
        engine = host.Engine(folder, loaded=False, **options)
    return engine.served(), lines


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"cpu_offload_gb": 1}, "weights are offloaded"),
        ({"load_format": "sharded_state"}, "load format 'sharded_state' may hold"),
        ({"dtype": "float32"}, "the model's dtype is torch.float32"),
    ],
)
def test_engines_that_it_leaves(tmp_path, options, reason):
    served, (line,) = build(tmp_path, "llama", FORMATS["int8"], **options)
    assert served == (False, False)
    assert line.startswith(f"qgemm leaves every layer to vLLM: {reason}")


@pytest.mark.parametrize("name", ["fp8", "nvfp4a16", "modelopt_nvfp4a16", "mxfp4"])
def test_another_card(tmp_path, monkeypatch, name):
    monkeypatch.setattr(host.engine, "card_obstacle", lambda: "cuda:0 is not a Hopper card")
    served, lines = build(tmp_path, "moe", FORMATS[name])
    assert served == (False, False)
    assert lines == ["qgemm leaves every layer to vLLM: cuda:0 is not a Hopper card."]


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"enable_lora": True}, "LoRA is on"), ({"moe_backend": "triton"}, "moe_backend is 'triton'")],
)
def test_experts_that_it_leaves(tmp_path, options, reason):
    served, lines = build(tmp_path, "moe", FORMATS["fp8"], **options)
    assert served == (True, False)
    assert lines == [f"qgemm leaves FP8 experts to vLLM: {reason}."]


def test_lora_still_finds_the_experts_of_a_models_own_runner():
    from vllm.lora.layers import FusedMoEWithLoRA
    from vllm.plugins import load_general_plugins

    class Runner(host.MoERunner):
        def __init__(self):
            pass

    load_general_plugins()
    assert FusedMoEWithLoRA.can_replace_layer(Runner(), None, ["gate_proj", "up_proj"])
    assert not FusedMoEWithLoRA.can_replace_layer(object(), None, ["gate_proj", "up_proj"])


def test_weights_of_eight_bits_with_zero_points(tmp_path):
    served, lines = build(tmp_path, "llama", checkpoints.packed("compressed", 128, True, bits=8))
    assert served == (False, False)
    assert lines == ["qgemm leaves W8A16 linear layers to vLLM: they have zero points."]


@pytest.mark.parametrize(
    ("name", "backend"),
    [("fp8", "cutlass"), ("nvfp4a16", "marlin"), ("modelopt_nvfp4a16", "marlin")],
)
def test_the_users_choice_of_kernel_stands(tmp_path, name, backend):
    assert build(tmp_path, "llama", FORMATS[name], linear_backend=backend)[0] == (False, False)


def test_an_unquantized_model_is_untouched(tmp_path):
    write(tmp_path, "moe", FORMATS["fp8"])
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with host.logged() as lines:
        engine = host.Engine(tmp_path, loaded=False)
    assert (engine.served(), lines) == ((False, False), [])
    assert "qgemm" not in str(engine.config.compilation_config.inductor_compile_config)


@pytest.fixture
def refusal(monkeypatch):
    """What `register` logs, where it must not reach vLLM's selectors."""
    from qgemm._integrations.vllm import selectors

    def register():
        monkeypatch.setattr(selectors, "join", functools.partial(pytest.fail, "it joined"))
        with host.logged() as lines:
            plugin.register()
        (line,) = lines
        return line

    return register


def test_it_can_be_turned_off(monkeypatch, refusal):
    monkeypatch.setenv("QGEMM_VLLM", "0")
    assert refusal() == "qgemm leaves every layer to vLLM: QGEMM_VLLM is 0."


@pytest.mark.parametrize("version", ["0.25.1", "0.99.0", "0.36.1rc1.dev7+gabc", "1.36.0", "dev"])
def test_a_vllm_that_it_does_not_know(monkeypatch, refusal, version):
    monkeypatch.setattr(host.vllm, "__version__", version)
    assert refusal().endswith(f"and this is {version}.")


def test_importing_qgemm_or_the_entry_point_does_not_import_vllm():
    script = "import sys, qgemm._integrations.vllm; sys.exit('vllm' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
