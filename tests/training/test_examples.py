"""The scripts in examples/."""

import json
import re
import runpy
import sys

import pytest
import torch

import qgemm
from tests import ROOT
from tests.support.processes import run_two

EXPERT_PARALLEL = ROOT / "examples" / "expert_parallel.py"
FINETUNE = EXPERT_PARALLEL.with_name("finetune.py")
CPU = torch.device("cpu")

# Runs the script as torchrun would, and keeps the layer's result.
WORKER = """
import runpy, sys, torch
script, saved = sys.argv[1:3]
del sys.argv[1:3]
example = runpy.run_path(script)
layer, call = example["ParallelExperts"], example["ParallelExperts"].__call__
def saving(*arguments):
    torch.save(result := call(*arguments), saved)
    return result
layer.__call__ = saving
example["main"]()
"""


def test_two_gloo_processes_match_the_layer_in_one(tmp_path):
    options = ["--cpu", "--init-method", (tmp_path / "rendezvous").as_uri()]
    outputs = run_two(
        lambda rank: ["-c", WORKER, EXPERT_PARALLEL, tmp_path / f"{rank}.pt", *options]
    )

    example = runpy.run_path(EXPERT_PARALLEL)
    weights = example["load_experts"](range(example["EXPERTS"]), CPU)
    for rank, output in enumerate(outputs):
        x, topk_weights, ids = example["routed_tokens"](rank, CPU)
        whole = qgemm.fused_moe(x, *weights, topk_weights, ids).float()
        shares = [qgemm.fused_moe(x, *weights, topk_weights * (ids % 2 == r), ids) for r in (0, 1)]
        # Each process's share, their sum and the whole are each rounded once to bf16.
        bound = 2**-8 * (sum(share.float().abs() for share in shares) + 2 * whole.abs())
        assert ((torch.load(tmp_path / f"{rank}.pt") - whole).abs() <= bound).all()
        assert float(re.fullmatch(rf"rank {rank} on cpu: (\S+) .*\n", output)[1]) < 2**-7


def test_without_torchrun_it_says_how_to_start_it(monkeypatch, capsys):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setattr(sys, "argv", ["expert_parallel.py"])
    with pytest.raises(SystemExit):
        runpy.run_path(EXPERT_PARALLEL, run_name="__main__")
    assert "start it with torchrun" in capsys.readouterr().err


def finetune(monkeypatch, folder, *options):
    """Five steps in float32. Returns each run's losses, with the held-out one last."""
    sizes = ["--steps", "5", "--batch", "2", "--length", "32", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["finetune.py", *sizes, "--out", str(folder), *options])
    runpy.run_path(FINETUNE, run_name="__main__")
    assert (folder / "losses.png").read_bytes().startswith(b"\x89PNG")
    runs = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    return {name: torch.tensor([*run["losses"], run["held_out"]]) for name, run in runs.items()}


def assert_near_plain(runs):
    """The last loss is within the 2% that a recipe may cost, and yet not the same."""
    plain = runs.pop("plain")
    for name, losses in runs.items():
        assert 0 < abs(losses[-1] / plain[-1] - 1) < 0.02, name


def test_every_recipe_follows_plain_precision_on_a_local_model(monkeypatch, tmp_path, capsys):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "of", "a", "is", ".", ","]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(model := tmp_path / "model")
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(model)
    (text := tmp_path / "text").write_text(json.__doc__ * 2)
    runs = finetune(monkeypatch, tmp_path / "runs", "--model", str(model), "--text", str(text))
    assert len(runs) == 7 == capsys.readouterr().out.count("%\n")
    assert all(losses[-1] < losses[0] for losses in runs.values())
    assert_near_plain(runs)


def lora(monkeypatch, capsys, folder, *options):
    """Each format's held-out losses, before and after."""
    monkeypatch.setattr(sys, "argv", ["lora.py", "--out", str(folder), *options])
    runpy.run_path(FINETUNE.with_name("lora.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-3:]]
    assert all((folder / name / "adapter_model.safetensors").exists() for name, *_ in rows)
    return {name: (float(before), float(after)) for name, before, after in rows}


def test_lora_lowers_the_loss_on_quantized_weights_as_on_floats(monkeypatch, capsys, tmp_path):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "of", "a", "is", ".", ","]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(model := tmp_path / "model")
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(model)
    losses = lora(monkeypatch, capsys, tmp_path, "--model", str(model), "--steps", "8")
    falls = {name: before - after for name, (before, after) in losses.items()}
    assert falls["none"] > 0.02
    assert [falls["fp8"], falls["w4a16"]] == pytest.approx([falls["none"]] * 2, rel=0.2)


@pytest.mark.hub
def test_minilm_follows_plain_precision_for_five_steps(monkeypatch, tmp_path):
    assert_near_plain(finetune(monkeypatch, tmp_path, "--recipes", "plain", "mxfp8", "fp8_block"))
