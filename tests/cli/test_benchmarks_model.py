"""benchmarks/model.py, on tiny models."""

import json
import runpy
import sys

import pytest
import torch

from qgemm._cli import timing
from tests import ROOT
from tests.support.models.checkpoints import TOKENS, build, logits

SCRIPT = ROOT / "benchmarks" / "model.py"


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(SCRIPT))


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_each_pass_is_counted_in_tokens_a_second(script, tmp_path, monkeypatch, capsys, name):
    def time_runs(runs, device, launches):
        assert real(runs, device, launches=launches, rounds=1)["step"] > 0
        return {"step": next(microseconds)}

    real, microseconds = timing.time_runs, iter([1000, 2000, 500, 500])
    build(name).config.save_pretrained(tmp_path)
    options = ["--batches", "3", "--prompts", "8", "--context", "5", "--layers", "2"]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), *options, "--json", str(tmp_path / "out")])
    monkeypatch.setattr(timing, "time_runs", time_runs)
    script["main"]()
    assert json.loads((tmp_path / "out").read_text()) == {
        "bf16": {"decode 3": 3000, "prefill 8": 4000},
        "fp8": {"decode 3": 6000, "prefill 8": 16000},
    }
    assert capsys.readouterr().out.split()[-5:] == ["fp8", "6000.0", "2.00x", "16000.0", "4.00x"]


def test_generate_is_timed_on_request(script, tmp_path, monkeypatch):
    build("llama").config.save_pretrained(tmp_path)
    options = ["--batches", "--prompts", "--generate", "--json", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), *options])
    script["main"]()
    assert json.loads((tmp_path / "out").read_text())["fp8"]["generate"] > 0


@torch.no_grad()
def test_its_attention_gives_transformers_logits(script):
    expected = build("llama", num_key_value_heads=1)
    cache = expected(TOKENS).past_key_values.layers[0]
    wanted = logits(expected)
    model = script["build"](expected.config, "bf16", torch.device("cpu")).float()
    model.load_state_dict(expected.state_dict())
    torch.testing.assert_close(logits(model), wanted)

    history = [tensor.clone() for tensor in (cache.keys, cache.values)]
    for tensor in history:
        tensor[:, :, -1] = 0
    model.model.layers[0].self_attn.history = history
    last = model(TOKENS[:, -1:], position_ids=torch.tensor([[8]]), use_cache=False).logits
    torch.testing.assert_close(last, wanted[:, -1:])


@pytest.mark.parametrize(("name", "billions"), [("llama-3-8b", 8.0), ("qwen3-30b-a3b", 30.5)])
def test_the_built_in_shapes_have_their_models_sizes(script, name, billions):
    config = script["transformers"].AutoConfig.for_model(**script["SHAPES"][name])
    model = script["build"](config, "bf16", torch.device("meta"))
    assert round(model.num_parameters() / 1e9, 1) == billions
