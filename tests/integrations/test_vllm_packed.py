"""GPTQ and AWQ tensors mean to qgemm what they mean to vLLM's own kernels."""

import importlib

import pytest
import safetensors.torch
import torch

import qgemm.hf
from tests.support.models import packed_checkpoints as packed
from tests.support.models.checkpoints import build

pytestmark = [pytest.mark.hopper, pytest.mark.vllm]

LAYER = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def vllm():
    importlib.import_module("vllm._custom_ops")
    return torch.ops._C


def load(folder, settings, make):
    """One layer's tensors in the files, and the values [K, N] that qgemm loads from them."""
    packed.write_layers(build("llama"), folder, settings, lambda _, *sizes: make(*sizes))
    stored = safetensors.torch.load_file(folder / "model.safetensors", "cuda")
    tensors = {key.rpartition(".")[2]: t for key, t in stored.items() if key.startswith(LAYER)}
    layer = qgemm.hf.from_pretrained(folder, device="cuda").get_submodule(LAYER)
    return tensors, layer.weight.clone().t()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("sym", "v2"), [(True, False), (False, False), (False, True)])
@pytest.mark.parametrize("reorder", [0, 1])
def test_gptq_values_are_those_of_its_gemm(tmp_path, vllm, bits, sym, v2, reorder):
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 64, "sym": sym}
    settings |= {"desc_act": bool(reorder), "checkpoint_format": "gptq_v2" if v2 else "gptq"}

    def make(*sizes):
        # Version 1 cannot hold a zero point of 0, for which vLLM has no wrap-around.
        return packed.gptq(*sizes, bits, 64, sym, v2, reorder, least_zero=1)

    tensors, ours = load(tmp_path, settings, make)
    order = tensors["g_idx"].argsort().int() if reorder else tensors["g_idx"].new_empty(0)
    vllm.gptq_shuffle(tensors["qweight"], order, bits)
    identity = torch.eye(len(ours), dtype=torch.float16, device="cuda")
    parts = (tensors[key] for key in ("qweight", "qzeros", "scales"))
    theirs = vllm.gptq_gemm(identity, *parts, order, True, v2, bits)
    torch.testing.assert_close(theirs.float(), ours, rtol=2**-10, atol=2**-24)  # fp16's rounding


@pytest.mark.parametrize("group", [32, 128])
def test_awq_values_are_those_of_its_dequantizer(tmp_path, vllm, group):
    settings = {"quant_method": "awq", "bits": 4, "group_size": group}
    tensors, ours = load(tmp_path, settings, lambda *sizes: packed.awq(*sizes, group))
    theirs = vllm.awq_dequantize(*(tensors[k] for k in ("qweight", "scales", "qzeros")), 0, 0, 0)
    torch.testing.assert_close(theirs.float(), ours, rtol=2**-10, atol=2**-24)
