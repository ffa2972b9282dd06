"""vLLM's own configs, selectors, loaders, models and compiler, on the CPU.

Importing this comes before any import of vLLM. It stands in for the card, for attention and for the
few of vLLM's CUDA kernels that a model calls around qgemm's ops.
"""

# ruff: noqa: E402
import contextlib
import ctypes
import gc
import logging
import os
import subprocess
import sys
import tempfile

import torch
from torch.nn import functional

from qgemm._backends import native
from qgemm._ops import prepacked

FOLDER = tempfile.TemporaryDirectory()
os.environ.update(
    VLLM_CACHE_ROOT=FOLDER.name,
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_DISABLE_SHARED_EXPERTS_STREAM="1",
    VLLM_USE_DEEP_GEMM="0",
    TVM_FFI_DISABLE_TORCH_C_DLPACK="1",
)


def load_schemas():
    """vLLM's libraries define its ops, and load beside an empty driver if they bind lazily."""
    driver = f"{FOLDER.name}/libcuda.so.1"
    command = ["cc", "-shared", "-x", "c", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", driver]
    subprocess.run(command, check=True)
    ctypes.CDLL(driver)
    sys.setdlopenflags(os.RTLD_LAZY)
    from vllm import platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability

    class Hopper(CudaPlatformBase):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 * 2**30)
        num_compute_units = classmethod(lambda cls, device_id=0: 132)
        device_count = classmethod(lambda cls: 2)
        is_pin_memory_available = classmethod(lambda cls: False)
        is_arch_support_pdl = classmethod(lambda cls: False)

        @classmethod
        def get_attn_backend_cls(cls, *args, **kwargs):
            return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

        @classmethod
        def get_device_communicator_cls(cls):
            return "vllm.distributed.device_communicators.base_device_communicator." + (
                "DeviceCommunicatorBase"
            )

    platforms._current_platform = Hopper()
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "current_platform" in vars(module):
            module.current_platform = platforms._current_platform


load_schemas()

import vllm
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

from qgemm._integrations.vllm import engine

engine.card_obstacle = lambda: None
LIMITS = {"groups": 4096, "topk": 128, "moe_row": 32768, "router_experts": 512}
native.limit = (LIMITS | {"router_choices": 32, "router_tokens": 10}).__getitem__
registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM again
prepacked.ON_EVERY_DEVICE = True
torch.accelerator.max_memory_allocated = torch.accelerator.memory_reserved = lambda *_: 0
torch.accelerator.empty_cache = torch.accelerator.synchronize = lambda *_: None


@torch.library.impl("_moe_C::topk_softmax", "CPU")
def topk_softmax(weights, ids, _, logits, renormalize, *unused):
    top = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(top.values / top.values.sum(1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)


@torch.library.impl("_C::static_scaled_fp8_quant", "CPU")
def static_scaled_fp8_quant(result, x, scale, *unused):
    result.copy_((x.float() / scale).clamp(-448, 448))


@torch.library.impl("_C::silu_and_mul", "CPU")
def silu_and_mul(result, x):
    gate, up = x.chunk(2, -1)
    result.copy_(functional.silu(gate) * up)


def attend(layer, query, key, value, *_, output, **__):
    heads = (each.transpose(0, 1) for each in (query, key, value))
    result = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    return output.copy_(result.transpose(0, 1))


@contextlib.contextmanager
def logged():
    """The plugin's lines, as a new process would log them."""
    lines = []

    def note(record):
        lines.append(record.getMessage())

    vllm.logger._print_info_once.cache_clear()
    engine._unannounced.clear()
    engine.log.setLevel(logging.INFO)
    engine.log.addFilter(note)  # vLLM drops handlers as it sets up its logging
    try:
        yield lines
    finally:
        engine.log.removeFilter(note)


def kernel_of(layer):
    owners = getattr(layer, "scheme", None), layer.quant_method
    names = "kernel", "linear_kernel", "fp8_linear"
    found = (getattr(owner, name, None) for owner in owners for name in names)
    return next(filter(None, found), None)


class Engine:
    """A model as a worker would load it. `options` are those of `vllm.LLM`."""

    def __init__(self, folder, compiled=False, loaded=True, rendezvous=None, **options):
        compilation = {"cudagraph_mode": "NONE"} | options.pop("compilation_config", {})
        if not compiled:
            compilation |= {"mode": 0, "custom_ops": ["none"]}
        options = {"skip_tokenizer_init": True, "max_model_len": 64, "max_num_seqs": 4} | options
        arguments = vllm.EngineArgs(str(folder), compilation_config=compilation, **options)
        self.config = arguments.create_engine_config()
        size = self.config.parallel_config.tensor_parallel_size
        with self.running():
            if not torch.distributed.is_initialized():
                store = f"file://{rendezvous or FOLDER.name}/store"
                rank = int(os.environ.get("RANK", 0))
                distributed.init_distributed_environment(size, rank, store, rank, "gloo")
            gc.freeze()  # the loader collects garbage, which takes seconds
            distributed.destroy_model_parallel()
            distributed.initialize_model_parallel(size)
            if loaded:
                self.model = get_model(vllm_config=self.config)
            else:
                with set_default_torch_dtype(self.config.model_config.dtype):
                    self.model = initialize_model(self.config)
        for module in self.model.modules():
            if isinstance(module, Attention):
                module.impl.forward = attend
            if hasattr(module, "use_fused_embedding"):
                module.use_fused_embedding = False

    @contextlib.contextmanager
    def running(self):
        with set_current_vllm_config(self.config), torch.no_grad():
            yield

    def call(self, module, *args):
        with self.running(), set_forward_context(None, self.config, num_tokens=len(args[0])):
            return module(*args)

    def hidden_states(self, tokens):
        return self.call(self.model, tokens, torch.arange(len(tokens)))

    def linears(self):
        """The quantized ones, by their names within a decoder layer, of the first."""
        modules = self.model.model.layers[0].named_modules()
        return {n: m for n, m in modules if isinstance(m, LinearBase) and n.endswith("_proj")}

    def served(self):
        """Whether vLLM picked qgemm for all the linear layers, and for all the experts."""
        runners = [each for each in self.model.modules() if isinstance(each, MoERunner)]
        kinds = map(kernel_of, self.linears().values()), (each._quant_method for each in runners)
        answers = [{type(each).__module__.startswith("qgemm") for each in kind} for kind in kinds]
        assert all(len(each) <= 1 for each in answers)
        return tuple(each == {True} for each in answers)
