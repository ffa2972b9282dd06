"""Each of transformers' causal-LM and MoE architectures, from its float files to a saved folder.

A few run by default. `QGEMM_ARCHITECTURES=all` runs every one, in about ten minutes of one core.
"""

import copy
import os

import pytest
import torch
import transformers

import qgemm.hf
from qgemm._cli import main
from qgemm.nn import Experts, quantize_model
from tests.support.models.architectures import CAUSAL, architectures, tiny
from tests.support.models.checkpoints import assert_same_bits

QUICK = ["gpt2", "gpt_oss", "granitemoe", "gemma4_text", "qwen3_vl_moe", "llama4_text", "dbrx"]
QUICK += ["deepseek_v4", "nemotron_h", "ergo", "step3p7", "inkling2_text", "exaone"]
EVERY = os.environ.get("QGEMM_ARCHITECTURES") == "all"
# transformers takes their experts only as stacks, for which it has no quantized layout.
# So a save holds their values, and only the converter's has codes.
STACKED = ("aria", "dbrx", "ergo", "ernie4_5_vl_moe", "gemma4", "gpt_oss", "granitemoe", "hy_v4")
STACKED += ("inkling", "lara_mini", "minimax_m3_vl_text", "mistral_large4", "muse_spark")
STACKED += ("qwen3_vl_moe", "step3p7", "unlimited_ocr", "zaya")
# DiffusionGemma ties its decoder to its encoder, and JetMoE's experts are no MLPs of their own.
EXCEPTIONS = {"diffusion_gemma": "tied to another layer", "jetmoe": "experts whose arithmetic"}
TOKENS = torch.arange(3, 19)[None]


@torch.no_grad()
def logits(model):
    torch.manual_seed(0)
    return model(input_ids=TOKENS, use_cache=False).logits.float()


def error(model, other):
    ours, theirs = logits(model), logits(other)
    return ((ours - theirs).norm() / theirs.norm()).item()


def allowed_error(floats):
    """Random models amplify rounding by very different factors, so each is tried with noise.

    Activations are rounded as well as weights, and a single draw may be half the usual.
    """
    noisy = copy.deepcopy(floats)
    for matrix in (each for each in noisy.parameters() if each.dim() > 1):
        matrix.data *= 1 + torch.randn_like(matrix) * 2**-4 / 3**0.5
    return 2 * error(noisy, floats)


def layer_bytes(model):
    """Of the float matrices and stacks in the language model's layers. Codes are no parameters."""
    decoder = model.get_decoder()
    lists = [each for each in decoder.modules() if isinstance(each, torch.nn.ModuleList)]
    tables = {each.weight for each in decoder.modules() if isinstance(each, torch.nn.Embedding)}
    found = {tensor for layers in lists for tensor in layers.parameters() if tensor.dim() > 1}
    return sum(tensor.nbytes for tensor in found - tables)


KINDS = [kind for kind in architectures() if (EVERY or kind in QUICK) and kind not in EXCEPTIONS]


@pytest.mark.parametrize("kind", [kind for kind in EXCEPTIONS if kind in architectures()])
def test_what_stays_in_floats_is_named(tmp_path, caplog, kind):
    tiny(kind).save_pretrained(tmp_path)
    model = qgemm.hf.from_pretrained(tmp_path)
    assert EXCEPTIONS[kind] in caplog.text
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(qgemm.hf.from_pretrained(tmp_path / "saved"), model)


@pytest.mark.parametrize("kind", KINDS)
def test_it_quantizes_generates_saves_and_loads_again(tmp_path, kind):
    plain, saved, converted = (tmp_path / name for name in ("plain", "saved", "converted"))
    (source := tiny(kind)).save_pretrained(plain)
    is_causal = CAUSAL.get(source.config.model_type) == type(source).__name__
    theirs = (transformers.AutoModelForCausalLM if is_causal else type(source)).from_pretrained
    floats, model = theirs(plain), theirs(plain, quantization_config=qgemm.hf.QGemmConfig())
    assert_same_bits(model, quantize_model(theirs(plain)))
    assert model.num_parameters() == floats.num_parameters()
    assert 0 < error(model, floats) < (bound := allowed_error(floats))
    model.generate(input_ids=TOKENS, max_new_tokens=2, do_sample=False)
    if has_experts := any("xperts" in type(module).__name__ for module in floats.modules()):
        assert any(isinstance(module, Experts) for module in model.modules())
        assert layer_bytes(model) <= 0.15 * layer_bytes(floats)

    model.save_pretrained(saved)
    assert main(["quantize", str(plain), str(converted)]) == 0
    for folder in (saved, converted):
        assert_same_bits(qgemm.hf.from_pretrained(folder), model)
    read, report = theirs(saved, output_loading_info=True)
    assert not any(report.values())
    assert error(model, read) < bound
    if has_experts and kind.startswith(STACKED):
        with pytest.raises(ValueError, match=r"only as one stack.*qgemm"):
            theirs(converted)
