"""Whether qgemm may serve the engine that is being built, and what it tells the log."""

import contextlib
import traceback
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config, get_current_vllm_config_or_none
from vllm.logger import init_logger
from vllm.model_executor.model_loader.utils import get_model_architecture

from qgemm._backends import batch_invariant, native
from qgemm._core.checks import HALVES
from qgemm._integrations.vllm import compile_cache, log

# These read a checkpoint's own tensors. The others take them as vLLM's kernels have laid them out.
_LOADERS = {"auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"}
_LOADERS |= {"mistral", "pt", "npcache", "dummy"}

_info_once = init_logger(log.name).info_once
_unannounced: dict[str, None] = {}
_invariance = contextlib.ExitStack()


class LinearKernel:
    """Comes before a vLLM class among the bases of each of the plugin's kernels."""

    layers: str  # for the log
    config: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        enlist(self.describe(self.config))

    @classmethod
    def describe(cls, config: Any) -> str:
        return cls.layers

    @staticmethod
    def obstacle(config: Any) -> str | None:
        return None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        return verdict(cls.describe(config), cls.obstacle(config))

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        announce()
        super().process_weights_after_loading(layer)  # type: ignore[misc]


def verdict(layers: str, reason: str | None) -> tuple[bool, str | None]:
    """As `can_implement` gives it, for `layers` that have `reason` against them, or none."""
    if general := _obstacle(get_current_vllm_config_or_none()):
        layers, reason = "every layer", general
    if reason:
        _info_once("qgemm leaves %s to vLLM: %s.", layers, reason)
    return reason is None, reason


def enlist(layers: str) -> None:
    """Note that the model under construction has `layers` that qgemm serves."""
    _unannounced[layers] = None
    _invariance.close()
    if envs.VLLM_BATCH_INVARIANT:  # for the whole process, as vLLM has it
        _invariance.enter_context(batch_invariant())
    compile_cache.add_pass(get_current_vllm_config().compilation_config)


def announce() -> None:
    """Called as weights are processed, which is when every layer has been built."""
    if _unannounced:
        manner = ", batch-invariant" if envs.VLLM_BATCH_INVARIANT else ""
        _info_once("qgemm serves %s%s.", ", ".join(_unannounced), manner)
        _unannounced.clear()


def has_dummy_weights() -> bool:
    return get_current_vllm_config().load_config.load_format == "dummy"


def card_obstacle() -> str | None:
    return native.obstacle(torch.device("cuda", torch.cuda.current_device()))


def _obstacle(config: VllmConfig | None) -> str | None:
    if config is None or config.model_config is None:
        return "no model is being built"
    if reason := card_obstacle():
        return reason
    if config.model_config.dtype not in HALVES:
        return f"the model's dtype is {config.model_config.dtype}"
    if (loader := config.load_config.load_format) not in _LOADERS:
        return f"load format {loader!r} may hold weights in the layout of vLLM's kernels"
    frames = traceback.walk_stack(None)
    if any(str(frame.f_globals.get("__package__")) == "vllm.preload" for frame, _ in frames):
        return "preloaded weights must be in the layout of vLLM's kernels"
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded"
    if getattr(config.compilation_config.pass_config, "fuse_gemm_comms", False):
        return "fuse_gemm_comms overlaps only vLLM's own GEMMs with communication"
    model, name = get_model_architecture(config.model_config)
    if any(base.__module__.startswith("vllm.models.") for base in model.__mro__):
        return f"{name} has kernels of its own, which read its layers' weights"
    return None
