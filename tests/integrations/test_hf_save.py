"""`qgemm.hf.save_pretrained`: what it writes, and what it leaves if it dies."""

import os
import re
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from transformers import conversion_mapping
from transformers import core_model_loading as loading

import qgemm.hf
from qgemm.nn import Linear, quantize_model
from tests.support.models.checkpoints import (
    ERRORS,
    INT8_ERROR,
    TOKENS,
    allowed_error,
    assert_same_bits,
    assert_same_weights,
    build,
    contents,
    error,
    group,
    is_bf16_only,
    logits,
    read_by_transformers,
    widened,
    write_compressed_tensors,
    write_fp8,
)

theirs = transformers.AutoModelForCausalLM.from_pretrained
TINY = {"hidden_size": 40, "intermediate_size": 24}  # rows that are padded in memory


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("name", ["llama", "mixtral", "deepseek_v3"])
def test_what_is_saved_loads_with_the_same_bits(tmp_path, monkeypatch, device, name, format):
    monkeypatch.setattr("qgemm._checkpoints.publish.SHARD_BYTES", 200_000)
    sizes = {"hidden_size": 200, "moe_intermediate_size": 128}
    model = quantize_model(build(name, torch.bfloat16, **sizes).to(device), format)
    qgemm.hf.save_pretrained(model, tmp_path / "new" / "folder")
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "new" / "folder", format, device), model)


@pytest.mark.parametrize("format", [f for f in ERRORS if re.match(r"fp8|int8|mx(?!.*_a8)", f)])
@pytest.mark.parametrize("name", ["llama", "gpt_neox", "mixtral", "qwen3_moe"])
def test_what_is_saved_loads_in_transformers(tmp_path, monkeypatch, name, format):
    monkeypatch.setattr("qgemm._checkpoints.publish.SHARD_BYTES", 200_000)
    source = build(name, torch.bfloat16 if is_bf16_only(format) else torch.float32)
    model = quantize_model(source, format, skip=["lm_head", "embed_out", "v_proj"])
    qgemm.hf.save_pretrained(model, tmp_path)
    loaded = read_by_transformers(tmp_path)
    assert error(model.float(), widened(loaded)) < allowed_error(model)
    assert_same_weights(model, loaded)


def test_sparse_weights_are_saved_as_dense_ones_are(tmp_path):
    model = quantize_model(build("llama", hidden_size=40, intermediate_size=22), "int8_sparse")
    qgemm.hf.save_pretrained(model, tmp_path)
    assert "sparsity_config" not in (tmp_path / "config.json").read_text()
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)
    dense = qgemm.hf.from_pretrained(tmp_path, "int8")
    assert dense.model.layers[0].mlp.down_proj.weight.shape == (40, 22)
    assert torch.equal(logits(dense), logits(model))


def test_static_scales_and_mixed_formats_are_saved(tmp_path):
    groups = {
        "rest": group("float", "tensor", "tensor"),
        "mlp": group("int", "channel", "tensor", False, ["re:.*mlp"]),
    }
    write_compressed_tensors(build("llama"), tmp_path / "a", groups, ["lm_head"])
    model = qgemm.hf.from_pretrained(tmp_path / "a")
    qgemm.hf.save_pretrained(model, tmp_path / "b")
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "b"), model)
    assert torch.equal(logits(theirs(tmp_path / "b")), logits(theirs(tmp_path / "a")))


def with_rule(monkeypatch, source, targets, operation):
    """Give Llama's files a conversion, as some models' have in later releases of transformers."""
    find = conversion_mapping.get_checkpoint_conversion_mapping

    def rules(name):
        if name != "llama":
            return find(name)
        return [loading.WeightConverter(source, targets, operations=[operation])]

    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", rules)


@pytest.mark.parametrize("suffix", ["", ".weight"])
@pytest.mark.parametrize("skip", [[], ["up_proj"], ["up_proj", "gate_proj"]], ids=str)
def test_layers_that_files_join_are_saved(tmp_path, monkeypatch, skip, suffix):
    halves = [f"mlp.gate_proj{suffix}", f"mlp.up_proj{suffix}"]
    with_rule(monkeypatch, f"mlp.joined{suffix}", halves, loading.Chunk(dim=0))
    model = quantize_model(build("llama"), "int8", skip=["lm_head", *skip])
    qgemm.hf.save_pretrained(model, tmp_path)
    keys = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert ("model.layers.0.mlp.joined.weight" in keys) == (len(skip) == 2)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("skip", [[], ["up_proj"], ["up_proj", "gate_proj"]], ids=str)
def test_transformers_reads_layers_that_files_join(tmp_path, monkeypatch, skip):
    with_rule(monkeypatch, "mlp.joined", ["mlp.gate_proj", "mlp.up_proj"], loading.Chunk(dim=0))
    model = quantize_model(build("llama"), "int8", skip=["lm_head", *skip])
    qgemm.hf.save_pretrained(model, tmp_path)
    assert_same_weights(model, widened(theirs(tmp_path)))


@pytest.mark.parametrize("skip", [[], ["gate_proj"], ["up_proj"]], ids=str)
def test_weights_that_files_join_load_from_floats_and_from_codes(tmp_path, monkeypatch, skip):
    halves = ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
    with_rule(monkeypatch, "mlp.joined.weight", halves, loading.Chunk(dim=0))
    source = build("llama")
    values = write_fp8(source, tmp_path / "codes")
    model = qgemm.hf.from_pretrained(tmp_path / "codes")
    assert_same_bits(*(each.model.layers[0].mlp.up_proj for each in (model, values)))
    source.save_pretrained(tmp_path / "floats")
    model = qgemm.hf.from_pretrained(tmp_path / "floats", skip=skip)
    assert_same_bits(model, quantize_model(source, skip=skip))


def test_a_layer_that_is_converted_under_its_own_name_is_refused(tmp_path, monkeypatch):
    with_rule(monkeypatch, "q_proj.weight", "q_proj.weight", loading.Transpose(0, 1))
    with pytest.raises(ValueError, match=r"converts .*q_proj\.weight.*in skip"):
        qgemm.hf.save_pretrained(quantize_model(build("llama")), tmp_path)


def test_compiled_parts_are_saved_under_their_own_names(tmp_path):
    expected, model = (quantize_model(build("llama", **TINY)) for _ in range(2))
    model.model.layers[0] = torch.compile(model.model.layers[0])
    model.model.norm = torch.compile(model.model.norm)
    qgemm.hf.save_pretrained(torch.compile(model), tmp_path)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.model.layers.pop(1), r"has no model\.layers\.1\..*config gives"),
        (lambda model: model.config.update({"vocab_size": 70}), r"\(64, 40\).*\(70, 40\)"),
        (lambda model: model.config.update({"intermediate_size": 8}), r"\(24, 40\).*\(8, 40\)"),
        (lambda model: model.add_module("extra", Linear(4, 4)), r"gives no extra\.weight"),
        (lambda model: model.to("meta"), "on the meta device"),
    ],
)
def test_a_model_that_would_not_load_does_not_replace_one_that_does(tmp_path, change, cause):
    model = quantize_model(build("llama", **TINY, num_hidden_layers=2))
    qgemm.hf.save_pretrained(model, tmp_path)
    before = contents(tmp_path)
    change(model)
    with pytest.raises(ValueError, match=cause):
        qgemm.hf.save_pretrained(model, tmp_path)
    assert contents(tmp_path) == before


def test_a_path_that_is_no_folder_is_named(tmp_path):
    model = quantize_model(build("llama", **TINY))
    (tmp_path / "file").write_text("mine")
    with pytest.raises(NotADirectoryError, match=r"path is .*file, a file"):
        qgemm.hf.save_pretrained(model, tmp_path / "file")
    with pytest.raises(ValueError, match="path has type LlamaForCausalLM"):
        qgemm.hf.save_pretrained(tmp_path, model)
    assert contents(tmp_path) == {"file": b"mine"}


def test_saved_files_have_the_permissions_of_any_new_file(tmp_path):
    qgemm.hf.save_pretrained(quantize_model(build("llama", **TINY)), tmp_path)
    (tmp_path / "new").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_a_loaded_model_generates_by_its_saved_settings(tmp_path):
    model = quantize_model(build("llama", **TINY))
    model.generation_config.update(max_new_tokens=3, min_new_tokens=3)
    qgemm.hf.save_pretrained(model, tmp_path)
    loaded = qgemm.hf.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert loaded.generate(TOKENS[:1]).shape == (1, 9 + 3)


@pytest.mark.parametrize("shard_bytes", [(10**9, 8000), (8000, 10**9), (8000, 8000)], ids=str)
def test_a_save_that_dies_at_any_step_leaves_a_whole_checkpoint(tmp_path, monkeypatch, shard_bytes):
    """A copy of the folder, taken between two steps, is what a kill would leave there."""
    old, new = (quantize_model(build("llama", **TINY), format) for format in ("fp8", "int8"))
    folder, remains = tmp_path / "model", []
    monkeypatch.setattr("qgemm._checkpoints.publish.SHARD_BYTES", shard_bytes[0])
    qgemm.hf.save_pretrained(old, folder)
    (folder / "tokenizer.json").write_text("mine")

    def copying_after(step):
        def run(*args, **kwargs):
            step(*args, **kwargs)
            remains.append(shutil.copytree(folder, tmp_path / str(len(remains))))

        return run

    monkeypatch.setattr("qgemm._checkpoints.publish.SHARD_BYTES", shard_bytes[1])
    with monkeypatch.context() as patch:
        for module, name in [(os, "replace"), (os, "link"), (os, "unlink")]:
            patch.setattr(module, name, copying_after(getattr(module, name)))
        patch.setattr(safetensors.torch, "save_file", copying_after(safetensors.torch.save_file))
        qgemm.hf.save_pretrained(new, folder)

    is_new = []
    for remain in remains:
        model = qgemm.hf.from_pretrained(remain)
        is_new.append(model.model.layers[0].mlp.up_proj.format == "int8")
        assert_same_bits(model, new if is_new[-1] else old)
    assert is_new == sorted(is_new) and not is_new[0] and is_new[-1]
    assert error(new, theirs(remains[is_new.index(True)])) < INT8_ERROR
    for remain in remains:
        qgemm.hf.save_pretrained(new, remain)
        assert contents(remain) == contents(folder)
    assert contents(folder)["tokenizer.json"] == b"mine"


@pytest.mark.parametrize("fault", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_folder_as_it_was(tmp_path, monkeypatch, fault):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise fault

    qgemm.hf.save_pretrained(quantize_model(build("llama", **TINY)), tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    with pytest.raises(type(fault)):
        qgemm.hf.save_pretrained(quantize_model(build("llama", **TINY), "int8"), tmp_path)
    assert contents(tmp_path) == before


def test_a_model_saves_over_its_own_files_even_without_hard_links(tmp_path, monkeypatch):
    def refuse(source, target):
        raise PermissionError

    expected = quantize_model(build("llama", **TINY))
    qgemm.hf.save_pretrained(expected, tmp_path)
    model, before = qgemm.hf.from_pretrained(tmp_path), contents(tmp_path)
    monkeypatch.setattr(os, "link", refuse)
    qgemm.hf.save_pretrained(model, tmp_path)
    assert contents(tmp_path).keys() == before.keys()
    assert_same_bits(model, expected)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize(
    "file", [None, "config.json", "generation_config.json", "model.safetensors"]
)
def test_files_that_qgemm_did_not_save_are_never_replaced(tmp_path, file):
    model = build("llama", **TINY)
    if file is None:
        model.save_pretrained(tmp_path)
    else:
        (tmp_path / file).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=file or "config.json"):
        qgemm.hf.save_pretrained(quantize_model(model), tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: quantize_model(torch.nn.Linear(4, 4)), "must be a transformers model"),
        (lambda: build("llama", **TINY), "no qgemm.nn layers"),
        (lambda: quantize_model(build("mixtral", **TINY), "fp8_block"), "spans gate and up"),
    ],
)
def test_a_model_that_the_layout_cannot_hold_is_refused(tmp_path, make, cause):
    with pytest.raises(ValueError, match=cause):
        qgemm.hf.save_pretrained(make(), tmp_path / "model")
    assert not (tmp_path / "model").exists()
