"""`qgemm.hf.QGemmConfig`, and the arguments that `from_pretrained` passes on to transformers."""

import copy
import pickle

import pytest
import torch
import transformers

import qgemm.hf
from qgemm.nn import Linear, quantize_model
from tests.support.models.checkpoints import (
    ERRORS,
    assert_same_bits,
    build,
    error,
    logits,
    write_fp8,
)
from tests.support.processes import run_two

theirs = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_transformers_quantizes_as_it_loads(tmp_path, device, name):
    build(name, torch.bfloat16).save_pretrained(tmp_path)
    skip = ["lm_head", "v_proj"]
    config = qgemm.hf.QGemmConfig("int8_azp", skip)
    model = theirs(tmp_path, quantization_config=config, device_map=device)
    expected = quantize_model(theirs(tmp_path).to(device), "int8_azp", skip=skip)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(each, expected)
        assert torch.equal(logits(each), logits(expected))


def test_a_mapping_gives_each_layer_the_format_of_its_first_pattern(tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    formats = {"*": "fp8", "q_proj": None, "experts": "w4a16", "self_attn.[qkv]*": "int8"}
    expected = theirs(tmp_path)
    quantize_model(expected, "w4a16", skip=["*_proj", "lm_head"])
    quantize_model(expected, "int8", skip=["[qo]_proj", "lm_head"])
    quantize_model(expected, "fp8", skip=["q_proj", "lm_head"])
    config = qgemm.hf.QGemmConfig(formats)
    assert_same_bits(theirs(tmp_path, quantization_config=config), expected)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path, formats), expected)
    qgemm.hf.save_pretrained(expected, tmp_path / "saved")
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "saved", formats), expected)


@pytest.mark.parametrize("format", ["fp8_block", "w4a16", "int8_sparse"])
def test_num_parameters_is_the_float_models(tmp_path, format):
    (floats := build("mixtral", intermediate_size=96)).save_pretrained(tmp_path)
    model = qgemm.hf.from_pretrained(tmp_path, format)
    torch.save(model, tmp_path / "whole.pt")
    copies = copy.deepcopy(model), torch.load(tmp_path / "whole.pt", weights_only=False)
    trainable = sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert model.num_parameters(only_trainable=True) == trainable
    assert model.model.num_parameters() == floats.model.num_parameters()
    del model
    for each in copies:
        for options in ({}, {"exclude_embeddings": True}):
            assert each.num_parameters(**options) == floats.num_parameters(**options)


def test_layers_that_their_parents_initialize_keep_their_weights(tmp_path):
    sizes = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1}
    source = transformers.T5EncoderModel(transformers.T5Config(**sizes, num_heads=2))
    source.save_pretrained(tmp_path)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), quantize_model(source))


def test_a_new_head_stays_in_floats_to_be_trained(tmp_path):
    build("llama").save_pretrained(tmp_path)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load(tmp_path, quantization_config=qgemm.hf.QGemmConfig())
    assert isinstance(model.model.layers[0].mlp.up_proj, Linear)
    assert not isinstance(model.score, Linear) and model.score.weight.requires_grad


def test_a_config_is_made_again_from_its_dict():
    settings = qgemm.hf.QGemmConfig("mxfp4", "mlp.*").to_dict()
    assert settings == {"quant_method": "qgemm", "format": "mxfp4", "skip": ["mlp.*"]}
    assert transformers.quantizers.AutoQuantizationConfig.from_dict(settings).to_dict() == settings


def test_transformers_arguments_are_passed_on(tmp_path):
    write_fp8(build("mixtral", num_hidden_layers=2), tmp_path / "inner")
    options = {"dtype": torch.float16, "num_hidden_layers": 1, "attn_implementation": "eager"}
    model = qgemm.hf.from_pretrained(tmp_path, subfolder="inner", device_map="auto", **options)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert len(model.model.layers) == 1
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_skipped_layers_of_a_quantized_checkpoint_have_its_values(tmp_path, caplog, name):
    expected = write_fp8(build(name), tmp_path)
    model = qgemm.hf.from_pretrained(tmp_path, skip="mlp.*")
    assert isinstance(model.model.layers[0].self_attn.q_proj, Linear)
    assert_same_bits(model.model.layers[0].mlp, expected.model.layers[0].mlp)
    assert "Dequantized" not in caplog.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": {"mlp.*": "int4"}}, r"format\['mlp.\*'\] is 'int4'"),
        ({"format": {}}, "format is {}"),
        ({"skip": [3]}, r"skip is \(3,\)"),
        ({"device": "cpu", "device_map": "auto"}, "device is 'cpu', beside a device_map"),
        ({"quantization_config": {}}, "quantization_config is given"),
        ({"device_map": {"": "disk"}}, "offload_folder"),
    ],
)
def test_bad_options_are_named(tmp_path, options, cause):
    build("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=cause):
        qgemm.hf.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_model_with_every_layer_skipped_saves_as_a_float_one(tmp_path, name):
    expected = write_fp8(build(name), tmp_path / "a")
    qgemm.hf.from_pretrained(tmp_path / "a", skip="*").save_pretrained(tmp_path / "b")
    assert_same_bits(theirs(tmp_path / "b"), expected)


def test_loaded_experts_take_float_tensors_in_the_models_own_layout(tmp_path):
    source = build("gpt_oss", torch.bfloat16, intermediate_size=256)  # down_proj is square
    floats = source.model.layers[0].mlp.experts.state_dict()
    expected = quantize_model(source, "mxfp4", skip=["*_proj", "lm_head"])
    expected.save_pretrained(tmp_path)
    model = qgemm.hf.from_pretrained(tmp_path)
    model.model.layers[0].mlp.experts.load_state_dict(floats)
    assert_same_bits(model, expected)


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("format", ["fp8", "w4a16_asym"])
@pytest.mark.parametrize("place", ["disk", pytest.param("cpu", marks=pytest.mark.gpu)])
def test_offloaded_layers_are_quantized_run_and_save(tmp_path, name, format, place):
    main = "cpu" if place == "disk" else 0
    build(name, torch.bfloat16, num_hidden_layers=2).save_pretrained(tmp_path / "a")
    # Each layer is quantized where it lies, and devices may break a search's near ties differently.
    expected, on_cpu = (
        qgemm.hf.from_pretrained(tmp_path / "a", format, at) for at in (main, "cpu")
    )
    expected.cpu().model.layers[1] = on_cpu.model.layers[1]
    outside = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    options = {"device_map": dict.fromkeys(outside, main) | {"model.layers.1": place}}
    config = qgemm.hf.QGemmConfig(format)
    model = theirs(tmp_path / "a", quantization_config=config, offload_folder=tmp_path, **options)
    model.save_pretrained(tmp_path / "b")
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "b", device="cpu"), expected)
    again = qgemm.hf.from_pretrained(tmp_path / "b", offload_folder=tmp_path / "c", **options)
    for each in (model, again):
        assert error(each, expected) <= (0 if place == "disk" else ERRORS[format])
        assert each.model.layers[1].self_attn.q_proj.format == format
        assert all(tensor.is_meta for tensor in each.model.layers[1].state_dict().values())


def test_a_config_a_variant_and_pickled_files_are_passed_on(tmp_path):
    source = build("mixtral", num_hidden_layers=2)
    source.save_pretrained(tmp_path, variant="fp32")
    torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    quantize_model(source).save_pretrained(tmp_path / "saved")
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path, variant="fp32"), source)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path), source)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "saved", num_hidden_layers=1)
    del source.model.layers[1]
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "saved", config=config), source)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="has no lm_head"):
        qgemm.hf.from_pretrained(tmp_path)


def test_dequantize_gives_a_float_model_of_the_same_values(tmp_path):
    expected = write_fp8(build("mixtral"), tmp_path)
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path).dequantize(), expected)


@pytest.mark.hub
def test_a_pipeline_quantizes_as_it_loads():
    options = {"quantization_config": qgemm.hf.QGemmConfig("int8")}
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    generate = transformers.pipeline("text-generation", name, model_kwargs=options)
    assert generate.model.model.layers[0].mlp.up_proj.format == "int8"
    (answer,) = generate("The capital of France is", max_new_tokens=2, do_sample=False)
    assert "Paris" in answer["generated_text"]


_SHARDED = """
import sys, pytest, torch, qgemm
from pathlib import Path
from transformers.distributed import DistributedConfig
from tests.support.models.checkpoints import FP8_ERROR, assert_same_bits, error
root, load = Path(sys.argv[1]), qgemm.hf.from_pretrained
store = f"file://{root}/store"
torch.distributed.init_process_group("gloo", store, rank=int(sys.argv[2]), world_size=2)
TENSOR, EXPERT = {"tp_size": 2}, {"tp_size": 2, "enable_expert_parallel": True}
CASES = [("llama", TENSOR), ("mixtral", TENSOR), ("mixtral", EXPERT)]
for index, (name, sizes) in enumerate(CASES):
    whole, saved = load(root / name), root / str(index)
    model = load(root / name, distributed_config=DistributedConfig(**sizes))
    model.save_pretrained(saved)
    assert_same_bits(load(saved), whole)
    for skip in ([], ["o_proj", "experts"]):
        again = load(saved, skip=skip, distributed_config=DistributedConfig(**sizes))
        assert error(again, whole) < FP8_ERROR
    assert error(model, whole) < FP8_ERROR
    assert model.num_parameters() == whole.num_parameters()
    layer = model.model.layers[0]
    cut = layer.mlp.experts.down_proj if sizes is EXPERT else layer.self_attn.o_proj
    codes = cut.state_dict()["weight"]
    assert codes.itemsize == 1 and codes.to_local().numel() == codes.numel() // 2
assert error(load(root / "llama", tp_plan="auto"), load(root / "llama")) < FP8_ERROR
with pytest.raises(FileExistsError):
    model.save_pretrained(root / "llama")
with pytest.raises(ValueError, match="fsdp_size 2"):
    load(root / "llama", distributed_config=DistributedConfig(fsdp_size=2))
"""


def test_a_model_loads_and_saves_in_shards(tmp_path, monkeypatch):
    for name in ("llama", "mixtral"):
        build(name, tie_word_embeddings=False).save_pretrained(tmp_path / name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("LOCAL_RANK", "0")
    run_two(lambda rank: ["-c", _SHARDED, str(tmp_path), str(rank)])
