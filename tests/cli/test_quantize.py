"""`qgemm quantize`."""

import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import qgemm.hf
from qgemm._cli import main
from qgemm._core.formats import SCHEMES
from tests.support.models.checkpoints import build, contents, edit_tensors, quantization, write_fp8


def tensors(folder):
    files = folder.glob("model*.safetensors")
    found = {key: t for file in files for key, t in safetensors.torch.load_file(file).items()}
    return {
        key: (t.dtype, t.shape, t.flatten().view(torch.uint8).numpy().tobytes())
        for key, t in found.items()
    }


@pytest.mark.parametrize(
    ("name", "format", "skip"),
    [
        *(("mixtral", format, "lm_head") for format in SCHEMES),
        ("llama", "fp8_block", "down_proj"),
        ("gpt2", "fp8", "lm_head"),
        ("gpt_oss", "fp8_block", "lm_head"),
        ("gpt_oss", "mxfp4", "*[_h][pe][ra][od]*"),
        ("llama4", "int8", "experts"),
        ("qwen3_moe", "w4a16", "layers.0.*"),
    ],
)
def test_it_writes_what_a_load_and_a_save_do(tmp_path, capsys, name, format, skip):
    source = build(name, torch.bfloat16, num_hidden_layers=1 + (name == "qwen3_moe"))
    source.save_pretrained(tmp_path / "a", max_shard_size="200KB")
    arguments = [str(tmp_path / "a"), str(tmp_path / "b"), "--format", format, "--skip", skip]
    assert main(["quantize", *arguments]) == 0
    assert "% of the bytes" in capsys.readouterr().out
    device = "cuda" if torch.cuda.is_available() else "cpu"
    qgemm.hf.from_pretrained(tmp_path / "a", format, device, skip=skip).save_pretrained(
        tmp_path / "c", compact=True
    )
    assert tensors(tmp_path / "b") == tensors(tmp_path / "c")
    assert quantization(tmp_path / "b") == quantization(tmp_path / "c")


def test_the_tokenizer_and_tensors_that_the_model_lacks_come_along(tmp_path):
    build("llama").save_pretrained(source := tmp_path / "a")
    edit_tensors(source, lambda found: found.update({"mtp.proj.weight": torch.ones(4, 4)}))
    for file in ("tokenizer.json", "chat_template.jinja", "README.md"):
        (source / file).write_text(file)
    for format in ("fp8", "int8"):
        assert main(["quantize", str(source), str(tmp_path / "b"), "--format", format]) == 0
    assert (tmp_path / "b/tokenizer.json").read_text() == "tokenizer.json"
    assert {"chat_template.jinja", "generation_config.json"} < contents(tmp_path / "b").keys()
    assert "README.md" not in contents(tmp_path / "b")
    assert tensors(tmp_path / "b")["mtp.proj.weight"] == tensors(source)["mtp.proj.weight"]
    assert "mtp.proj" in quantization(tmp_path / "b")["ignore"]


@pytest.mark.parametrize(
    ("model", "out", "more", "cause"),
    [
        ("floats", "floats", [], "config.json is not part of a checkpoint that qgemm saved"),
        ("floats", "notes", [], "tokenizer.json is not part of"),
        ("floats", "new", ["--skip", "*"], "No layer of"),
        ("codes", "new", [], "quantized already"),
        ("nowhere", "new", [], "not a folder"),
    ],
)
def test_bad_input_gets_a_line_and_changes_nothing(tmp_path, capsys, model, out, more, cause):
    build("llama").save_pretrained(tmp_path / "floats")
    write_fp8(build("llama"), tmp_path / "codes")
    (tmp_path / "notes").mkdir()
    for folder in ("floats", "notes"):
        (tmp_path / folder / "tokenizer.json").write_text(folder)
    before = {folder: contents(folder) for folder in tmp_path.iterdir()}
    assert main(["quantize", str(tmp_path / model), str(tmp_path / out), *more]) == 1
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert {folder: contents(folder) for folder in tmp_path.iterdir()} == before


class Killed(BaseException):
    pass


def test_a_run_that_dies_at_any_step_leaves_nothing_or_the_whole_model(tmp_path, monkeypatch):
    build("llama").save_pretrained(tmp_path / "a", max_shard_size="900KB")
    (tmp_path / "a/tokenizer.json").write_text("{}")
    expected = qgemm.hf.from_pretrained(tmp_path / "a").state_dict()
    for fatal in range(100):
        arguments, steps = ["quantize", str(tmp_path / "a"), str(out := tmp_path / str(fatal))], []

        def step(function, fatal=fatal, steps=steps):
            def run(*args):
                steps.append(args)
                if len(steps) > fatal:
                    raise Killed
                return function(*args)

            return run

        with monkeypatch.context() as patch:
            patch.setattr("shutil.rmtree", lambda path: None)  # a killed run cleans nothing up
            for name in ("replace", "link"):
                patch.setattr(os, name, step(getattr(os, name)))
            try:
                main(arguments)
                break
            except Killed:
                pass
        if (out / "config.json").exists():
            assert (out / "tokenizer.json").exists()
            torch.testing.assert_close(qgemm.hf.from_pretrained(out).state_dict(), expected)
        assert main(arguments) == 0
        assert not list(out.glob(".*"))
    assert 3 < fatal < 99


_PEAK = """
import sys
from pathlib import Path
from qgemm._cli import main
def status(key):
    return int(Path("/proc/self/status").read_text().partition(key)[2].split()[0]) * 1024
main(["quantize", sys.argv[1] + "/warm", sys.argv[1] + "/warmed"])
Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS:")
main(["quantize", sys.argv[1] + "/a", sys.argv[1] + "/b"])
print(status("VmHWM:") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe"])
def test_it_peaks_under_twice_the_largest_shard(tmp_path, name):
    """One layer's experts fill several shards, or one stack of them a whole shard."""
    build(name).save_pretrained(tmp_path / "warm")
    sizes = {"num_experts": 48, "moe_intermediate_size": 1024, "num_hidden_layers": 2}
    if name == "granitemoe":
        sizes = {"num_local_experts": 32, "intermediate_size": 1024, "num_hidden_layers": 3}
    build(name, torch.bfloat16, **sizes).save_pretrained(tmp_path / "a", max_shard_size="24MB")
    shards = [file.stat().st_size for file in (tmp_path / "a").glob("*.safetensors")]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-c", _PEAK, tmp_path], env=environment)
    assert int(output.split()[-1]) < 2 * max(shards) < sum(shards) / 2
    assert json.loads((tmp_path / "b/config.json").read_text())["quantization_config"]
