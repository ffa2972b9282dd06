"""`qgemm compare`, on tiny models saved to a folder and on one from the hub."""

import json
import math
import re
import runpy
import shutil
import sys

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import qgemm.hf
from qgemm._cli import main
from qgemm._cli.compare import compare
from qgemm._cli.devices import best_device
from qgemm._cli.eval_text import EVAL_TEXT
from qgemm._cli.model import load
from tests import ROOT

CPU = torch.device("cpu")
WORDS = sorted({word for passage in EVAL_TEXT for word in passage.split()})
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=48)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_positions=16)),
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, intermediate_size=48)
    ).half(),
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(
            **SIZES, intermediate_size=48, num_key_value_heads=2, num_local_experts=4
        )
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=len(WORDS), d_model=32, d_ff=48, num_layers=1, num_heads=2)
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=WORDS[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    for name, build in MODELS.items():
        build().save_pretrained(root / name)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(root / name)
    return root


def table_of(output):
    """The cells of each row, by its label. The heading's label is empty."""
    rows = (re.split(r"\s{2,}", line) for line in output.split("\n\n")[1].splitlines())
    return {label: cells for label, *cells in rows}


@pytest.mark.parametrize(
    ("model", "baseline", "figure", "layers"),
    [
        ("llama", "bf16", "perplexity", "7"),
        ("gpt2", "bf16", "perplexity", "4"),
        ("mixtral", "bf16", "perplexity", "5"),
        ("bert", "fp16", "mean cosine", "7"),
        ("t5", "bf16", "mean cosine", "6"),
    ],
)
def test_each_kind_of_model_gets_its_report(folders, capsys, model, baseline, figure, layers):
    assert main(["compare", str(folders / model), "--format", "fp8", "int8_azp"]) == 0
    output = capsys.readouterr().out
    table = table_of(output)
    assert table[""] == [baseline, "fp8", "int8_azp"]
    assert table["quantized layers"] == ["0", layers, layers]
    assert all(float(cell) > 0 for cell in table[figure] + table["eager time, ms"])
    assert re.search(r"^backend: (hopper|triton|reference)", output, re.MULTILINE)


@pytest.mark.parametrize("format", ["mxfp8_e4m3", "mxfp4", "int8_sparse", "w4a16", "nvfp4"])
def test_a_model_is_compared_before_and_after_saving(folders, tmp_path, format):
    shutil.copytree(folders / "mixtral", tmp_path, dirs_exist_ok=True, ignore=all_but_the_tokenizer)
    text_model = load(str(folders / "mixtral"))
    qgemm.hf.save_pretrained(text_model.variant(format, CPU), tmp_path)
    _, fresh = compare(text_model, [format], CPU)
    values, saved = compare(load(str(tmp_path)), [format], CPU)
    assert (fresh.quantized_layers, values.quantized_layers, saved.quantized_layers) == (5, 0, 5)
    assert saved.agreement["perplexity"] == fresh.agreement["perplexity"]
    # Beside its own values, the model no longer shows what quantizing the weights cost.
    assert saved.agreement["KL divergence"] < fresh.agreement["KL divergence"]


@torch.no_grad()
def test_a_language_models_figures_are_those_of_transformers_and_torch(folders):
    text_model = load(str(folders / "llama"))
    results = list(compare(text_model, ["fp8"], CPU))
    tokens = text_model.tokens
    model = transformers.LlamaForCausalLM.from_pretrained(folders / "llama", dtype=torch.bfloat16)
    before = model(tokens, labels=tokens)
    after = qgemm.nn.quantize_model(model, "fp8")(tokens, labels=tokens)

    p, q = (torch.distributions.Categorical(logits=r.logits.double()) for r in (before, after))
    same = (before.logits.argmax(-1) == after.logits.argmax(-1)).sum().item() / tokens.numel()
    for result, output in zip(results, (before, after), strict=True):
        assert result.agreement["perplexity"] == pytest.approx(math.exp(output.loss), rel=1e-5)
    assert results[1].agreement["same top token"] == pytest.approx(same)
    # A float32 log-probability near -6 is good to 2^-21.
    divergence = torch.distributions.kl_divergence(p, q).mean().item()
    assert results[1].agreement["KL divergence"] == pytest.approx(divergence, abs=2**-21)


@pytest.mark.parametrize(("model", "mlps"), [("llama", 1), ("mixtral", 4)])
def test_each_quantized_weight_saves_a_byte_and_each_channel_costs_four(folders, model, mlps):
    baseline, int8 = compare(load(str(folders / model)), ["int8"], CPU)
    weights, channels = 4 * 32 * 32 + mlps * 3 * 32 * 48, 4 * 32 + mlps * (32 + 2 * 48)
    assert baseline.weight_bytes - int8.weight_bytes == weights - 4 * channels


@pytest.mark.parametrize(
    ("model", "figure", "layers"),
    [
        ("llama", "same top token", "7"),
        ("mixtral", "KL divergence", "5"),
        ("t5", "mean cosine", "6"),
    ],
)
def test_a_quantized_checkpoint_is_set_beside_its_values(
    folders, tmp_path, capsys, model, figure, layers
):
    shutil.copytree(folders / model, tmp_path, dirs_exist_ok=True, ignore=all_but_the_tokenizer)
    qgemm.hf.save_pretrained(qgemm.hf.from_pretrained(folders / model, "fp8"), tmp_path)
    assert main(["compare", str(tmp_path)]) == 0
    table = table_of(capsys.readouterr().out)
    assert table[""] == ["bf16", "fp8"]
    assert table["quantized layers"] == ["0", layers]
    assert figure in table

    assert main(["compare", str(tmp_path), "--format", "int8"]) == 1
    assert re.fullmatch(r"qgemm compare: .*quantized already \(fp8\).*\n", capsys.readouterr().err)


def all_but_the_tokenizer(folder, names):
    return [name for name in names if not name.startswith("tokenizer")]


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def drop_a_tensor(folder):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    del tensors["transformer.ln_f.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "not a folder with a config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "JSON"),
        (lambda folder: edit_config(folder, model_type="nonesuch"), "nonesuch"),
        (
            lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}),
            "awq",
        ),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "header"),
        (drop_a_tensor, "transformer.ln_f.weight"),
    ],
)
def test_a_broken_folder_gets_one_line(folders, tmp_path, capsys, damage, cause):
    folder = shutil.copytree(folders / "gpt2", tmp_path / "model")
    damage(folder)
    assert main(["compare", str(folder)]) == 1
    output, errors = capsys.readouterr()
    assert output == ""
    assert re.fullmatch(rf"qgemm compare: cannot load .*{cause}.*\n", errors)


def test_a_name_that_the_hub_cannot_give_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["compare", "nobody/nothing"]) == 1
    assert re.fullmatch(r"qgemm compare: cannot load nobody/nothing: .*\n", capsys.readouterr().err)


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "qgemm._cli.compare")
    assert main(["compare"]) == 1
    assert re.fullmatch(r"qgemm compare: .*pip install transformers\n", capsys.readouterr().err)


def test_the_perplexity_script_agrees_with_torch(folders, tmp_path, monkeypatch, capsys):
    (tmp_path / "text").write_text(EVAL_TEXT[0])
    options = ["--model", str(folders / "llama"), "--windows", "2", "--length", "9"]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "text"), *options, "--formats", "int8"])
    runpy.run_path(str(ROOT / "benchmarks" / "perplexity.py"))["main"]()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]

    tokens = torch.tensor([WORDS.index(word) for word in EVAL_TEXT[0].split()[:18]]).view(2, 9)
    logits = transformers.LlamaForCausalLM.from_pretrained(folders / "llama")(tokens).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:])
    assert [row[0] for row in rows] == ["float32", "int8"]
    assert float(rows[0][1]) == pytest.approx(loss.exp().item(), abs=0.01)


@pytest.mark.gpu
def test_a_gpu_times_the_model_as_a_graph_too(folders):
    for result in compare(load(str(folders / "bert")), ["fp8"], best_device()):
        assert 0 < result.graph_microseconds < result.eager_microseconds


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_is_timed_eagerly(folders):
    def wait(module, inputs, output):
        output.sum().item()

    text_model = load(str(folders / "bert"))
    text_model.model.embeddings.register_forward_hook(wait)
    for result in compare(text_model, ["fp8"], best_device()):
        assert result.graph_microseconds is None
        assert result.eager_microseconds > 0


@pytest.mark.hub
def test_minilm_keeps_its_embeddings_in_fp8(capsys):
    assert main(["compare", "sentence-transformers/all-MiniLM-L6-v2"]) == 0
    table = table_of(capsys.readouterr().out)
    assert table["quantized layers"] == ["0", "37"]
    assert 0.99 <= float(table["mean cosine"][1]) < 1
