"""What a load and a save must keep, and a model's own `save_pretrained`."""

import copy
import gc
import io
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers

import qgemm.hf
from qgemm.nn import Experts, Linear, quantize_model
from tests.support.models.checkpoints import (
    INT8_ERROR,
    assert_same_bits,
    build,
    contents,
    edit_config,
    edit_tensors,
    error,
    logits,
    quantization,
    read_by_transformers,
    write_fp8,
)

theirs = transformers.AutoModelForCausalLM.from_pretrained
CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
MAKERS = {
    "quantize_model": lambda folder: quantize_model(theirs(folder)),
    "wrapped": lambda folder: quantize_model(torch.nn.ModuleList([theirs(folder)]))[0],
    "from_pretrained": qgemm.hf.from_pretrained,
    "QGemmConfig": lambda folder: theirs(folder, quantization_config=qgemm.hf.QGemmConfig()),
    "copied": lambda folder: copy.deepcopy(quantize_model(theirs(folder))),
    "pickled": lambda folder: pickled(qgemm.hf.from_pretrained(folder)),
    "inner model": lambda folder: with_quantized(theirs(folder), "model"),
    "one block": lambda folder: with_quantized(theirs(folder), "model.layers.0.self_attn"),
    "one layer": lambda folder: with_quantized(theirs(folder), "model.layers.0.mlp.experts"),
}


def with_quantized(model, name, format="fp8"):
    model.set_submodule(name, quantize_model(model.get_submodule(name), format))
    return model


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.fixture
def source(tmp_path):
    build("mixtral").save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("maker", MAKERS)
def test_a_models_own_save_writes_and_refuses_as_qgemms_does(tmp_path, source, maker):
    before, model = contents(source), MAKERS[maker](source)
    model.model.norm.weight.data += 1
    model.generation_config = transformers.GenerationConfig(max_new_tokens=3)
    model.save_pretrained(tmp_path / "own")
    qgemm.hf.save_pretrained(model, tmp_path / "qgemm")
    assert contents(tmp_path / "own") == contents(tmp_path / "qgemm")
    with pytest.raises(FileExistsError, match=r"config\.json"):
        model.save_pretrained(source)
    assert contents(source) == before


@pytest.mark.parametrize("format", ["int8", "w4a16", "nvfp4"])
def test_a_model_that_was_quantized_in_part_replaces_its_earlier_save(tmp_path, format):
    quantize_model(build("llama")).save_pretrained(tmp_path)
    model = with_quantized(build("llama", torch.bfloat16), "model.layers.0.mlp", format)
    model.save_pretrained(tmp_path)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)
    assert error(model, read_by_transformers(tmp_path)) < INT8_ERROR


@pytest.mark.parametrize("first", ["qgemm", "transformers.modeling_utils"])
def test_the_save_is_right_whichever_library_is_imported_first(tmp_path, first):
    model = with_quantized(build("llama"), "model")
    torch.save(model, tmp_path / "model.pt")
    program = f"import {first}, torch; torch.load('model.pt', weights_only=False)"
    command = [sys.executable, "-c", f"{program}.save_pretrained('saved')"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "saved"), model)


def test_two_saves_to_one_folder_take_turns(tmp_path, monkeypatch):
    first, second = (quantize_model(build("llama"), format) for format in ("fp8", "int8"))
    save_file, started = safetensors.torch.save_file, []

    def save_and_start_the_second(*args):
        save_file(*args)
        if not started:
            started.append(pool.submit(second.save_pretrained, tmp_path))
            wait(started, timeout=2)

    monkeypatch.setattr(safetensors.torch, "save_file", save_and_start_the_second)
    with ThreadPoolExecutor(1) as pool:
        first.save_pretrained(tmp_path)
        started[0].result()
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), second)


@pytest.mark.parametrize("target", ["experts.down_proj", "q_proj.weight"])
def test_a_layer_whose_parameter_is_adapted_stays_in_floats(target):
    settings = peft.LoraConfig(
        target_modules=[], target_parameters=[target], init_lora_weights=False
    )
    model = peft.get_peft_model(build("mixtral"), settings)
    assert error(quantize_model(copy.deepcopy(model), "int8"), model) < INT8_ERROR


def test_an_adapter_saves_its_values_after_its_model_is_quantized(tmp_path):
    settings = peft.LoraConfig(init_lora_weights=False, modules_to_save=["down_proj"])
    model = peft.get_peft_model(build("llama"), settings)
    expected = copy.deepcopy(peft.get_peft_model_state_dict(model))
    quantize_model(model).save_pretrained(tmp_path)
    assert isinstance(model.base_model.model.model.layers[0].self_attn.q_proj.base_layer, Linear)
    saved = safetensors.torch.load_file(tmp_path / "adapter_model.safetensors")
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)


@pytest.mark.parametrize("maker", ["quantize_model", "from_pretrained"])
def test_a_model_is_freed_with_its_last_name_but_saves_without_one(tmp_path, source, maker):
    MAKERS[maker](source).save_pretrained(tmp_path / "saved")
    model = MAKERS[maker](source)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "saved"), model)
    gc.collect()
    layer = weakref.ref(model.model.layers[0].self_attn.q_proj)
    del model
    assert layer() is None


def test_a_models_own_save_takes_transformers_arguments(tmp_path):
    model = quantize_model(build("llama"))
    model.save_pretrained(tmp_path / "none", is_main_process=False)
    with pytest.raises(ValueError, match="variant is 'fp8'"):
        model.save_pretrained(tmp_path / "none", variant="fp8")
    with pytest.raises(ValueError, match="state_dict is not the model's own"):
        model.save_pretrained(tmp_path / "none", state_dict=build("llama").state_dict())
    assert not contents(tmp_path)
    model.save_pretrained(tmp_path, state_dict=model.state_dict(), max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)


def test_a_model_with_nan_scales_does_not_replace_one_that_loads(tmp_path):
    model = quantize_model(build("llama"))
    model.save_pretrained(tmp_path)
    before = contents(tmp_path)
    model.model.layers[0].mlp.up_proj.weight_scale[3] = torch.nan
    with pytest.raises(ValueError, match=r"up_proj\.weight_scale holds NaN"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("format", ["int8", "fp8_block"])
def test_a_save_whose_producer_is_a_string_opens_and_is_mended(tmp_path, format):
    model = quantize_model(build("qwen3_moe", hidden_size=192), format)
    qgemm.hf.save_pretrained(model, tmp_path)
    edit_config(tmp_path, lambda config: config["quantization_config"].update(producer="qgemm"))
    qgemm.hf.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert quantization(tmp_path)["producer"] == {"name": "qgemm"}
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("scheme", "keys"),
    [
        (CACHE, ["k_scale", "v_scale"]),
        ("static", ["k_proj.output_scale", "v_proj.output_scale"]),
        (None, ["kv_scale", "attn.q_scale"]),
    ],
)
def test_the_caches_scales_and_scheme_are_kept(tmp_path, scheme, keys):
    scales = {f"model.layers.0.self_attn.{key}": torch.rand(1) for key in keys}
    write_fp8(build("llama"), tmp_path / "a", "tensor", "weight_scale")
    edit_tensors(tmp_path / "a", lambda tensors: tensors.update(scales))
    edit_config(tmp_path / "a", lambda c: c["quantization_config"].update(kv_cache_scheme=scheme))
    for source, target in ("ab", "bc"):
        model, report = qgemm.hf.from_pretrained(tmp_path / source, output_loading_info=True)
        assert not any(report.values())
        model.half().save_pretrained(tmp_path / target)
    tensors = safetensors.torch.load_file(tmp_path / "c" / "model.safetensors")
    torch.testing.assert_close({key: tensors[key] for key in scales}, scales, rtol=0, atol=0)
    assert quantization(tmp_path / "c").get("kv_cache_scheme") == (scheme and CACHE)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_scale_fmt_is_kept_and_followed(tmp_path, device, name):
    values = write_fp8(build(name), tmp_path / "a")
    edit_config(tmp_path / "a", lambda c: c["quantization_config"].update(scale_fmt="ue8m0"))
    qgemm.hf.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert quantization(tmp_path / "b")["scale_fmt"] == "ue8m0"
    model = qgemm.hf.from_pretrained(tmp_path / "b", device=device)
    assert all(m.power_of_two_scales for m in model.modules() if isinstance(m, Linear | Experts))
    # Only under a power of two do 1 and 3 both have codes. Each output is then exact.
    x = torch.zeros(1, 256)
    x[0, :2] = torch.tensor([1.0, 3.0])
    ours, exact = (each.model.layers[0].self_attn.q_proj for each in (model, values))
    torch.testing.assert_close(ours(x.to(device)).cpu(), exact(x), rtol=0, atol=2**-12)


def add_adapter(base, folder, **options):
    settings = peft.LoraConfig(init_lora_weights=False, lora_alpha=32, **options)
    peft.get_peft_model(theirs(base), settings).save_pretrained(folder)


@pytest.mark.parametrize(
    ("apart", "options"),
    [
        (False, {"target_modules": ["q_proj", "v_proj"]}),
        (True, {"target_modules": ["v_proj"]}),
        (False, {"target_modules": ["v_proj"], "target_parameters": ["mlp.experts.down_proj"]}),
    ],
)
def test_an_adapter_in_the_folder_is_applied_and_saved(tmp_path, source, device, apart, options):
    folder, plain = tmp_path / "adapter" if apart else source, theirs(source)
    add_adapter(source, folder, **options)
    model, expected = qgemm.hf.from_pretrained(folder, "int8", device), theirs(folder)
    assert error(plain, expected) > 3 * INT8_ERROR > 3 * error(model, expected)
    for _ in range(2):
        model.save_pretrained(tmp_path / "saved")
    loaded = qgemm.hf.from_pretrained(tmp_path / "saved", device=device)
    assert torch.equal(logits(loaded), logits(model))
    quantize_model(plain).save_pretrained(tmp_path / "saved")
    assert not list((tmp_path / "saved").glob("adapter*"))


def test_an_adapter_that_does_not_fit_is_named(tmp_path, source):
    build("mixtral", num_hidden_layers=2).save_pretrained(tmp_path / "deeper")
    add_adapter(tmp_path / "deeper", source, target_modules=["v_proj"])
    with pytest.raises(ValueError, match=r"adapter .* does not fit .*layers\.1"):
        qgemm.hf.from_pretrained(source)


def test_one_commit_serves_a_whole_load(tmp_path, monkeypatch):
    """The branch moves on after each request."""
    commits, asked = ["a" * 40, "b" * 40], []
    for commit, width in zip(commits, (128, 64), strict=True):
        model = build("llama", intermediate_size=width)
        model.save_pretrained(tmp_path / "hub" / commit, max_shard_size="300KB")

    def download(name, allow_patterns, revision):
        commit = commits[bool(asked)] if revision == "branch" else revision
        asked.append(revision)
        (folder := tmp_path / "cache" / commit).mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in (tmp_path / "hub" / commit).glob(pattern):
                shutil.copy(file, folder)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = qgemm.hf.from_pretrained("someone/model", revision="branch")
    assert_same_bits(model, quantize_model(build("llama")))
    assert set(asked[1:]) == {commits[0]}
