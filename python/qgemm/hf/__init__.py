"""Loads and saves transformers' models with quantized layers. It needs the `models` extra."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qgemm._core import checks
from qgemm._integrations import redirect_saves, register_with_diffusers

# transformers is an extra, and takes seconds to import, so each use imports the integration.
if TYPE_CHECKING:
    from qgemm._integrations.transformers import QGemmConfig

__all__ = ["QGemmConfig", "from_pretrained", "save_pretrained"]

redirect_saves()
register_with_diffusers()


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    format: str | Mapping[str, str | None] | None = None,
    device: torch.device | str | int | None = None,
    *,
    skip: Iterable[str] | None = None,
    fuse: bool = False,
    **kwargs: Any,
) -> nn.Module:
    """Load a model with `qgemm.nn` layers, one layer at a time, ready for inference.

    Args:
        name_or_path: a name on the Hugging Face hub, or a folder, with safetensors files.
        format: what a 16-bit checkpoint is quantized to, by default `"fp8"`. A quantized
            checkpoint loads as it is, so for one this must be None or its own format, or that
            format's sparse twin if its weights are 2:4.
        device: where the model goes, by default torch's default device.
        skip: patterns for layers to have in floats, as `qgemm.nn.quantize_model` takes them. By
            default they are `lm_head` in a 16-bit checkpoint, and none in a quantized one.
        fuse: as for `qgemm.nn.quantize_model`.
        **kwargs: for transformers' `from_pretrained`, such as `dtype`, `revision` or `device_map`.
    """
    from qgemm._integrations.transformers import load

    model: nn.Module = load(
        _text("name_or_path", name_or_path), format, device, skip, fuse=fuse, **kwargs
    )
    return model


def save_pretrained(
    model: nn.Module, path: str | os.PathLike[str], *, compact: bool = False
) -> None:
    """Save a quantized model in the folder `path`, in the compressed-tensors layout.

    Experts that transformers cannot read in that layout get gpt-oss's or DeepSeek's, if they fit.
    If it or vLLM cannot read the model, the logger `qgemm.hf` says so, and they refuse the folder.
    A checkpoint that qgemm saved there before is replaced in one step. Other files stay.
    The model's own `save_pretrained` does the same.

    Args:
        model: a transformers model, from `from_pretrained` or `qgemm.nn.quantize_model`.
        path: the folder, which is made if it is missing.
        compact: transformers reads some models' experts only in floats, such as Qwen3-VL-MoE's, so
            8-bit ones are saved as their values. This saves their codes, which it refuses.
    """
    from qgemm._integrations.transformers import save

    save(model, _text("path", path), compact=compact)


def __getattr__(name: str) -> Any:
    if name != "QGemmConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from qgemm._integrations.transformers import QGemmConfig

    return QGemmConfig


def _text(name: str, path: str | os.PathLike[str]) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise checks.bad_type(name, path, "a str or a Path")
    return os.fspath(path)
