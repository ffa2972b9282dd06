"""vLLM's own configs, selectors, loaders, models and compiler, on the CPU.

Importing this comes before any import of vLLM. It stands in for the card, for attention and for the
few of vLLM's CUDA kernels that a model calls around qgemm's ops.
"""

import contextlib
import ctypes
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

import vllm  # noqa: E402
from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

from qgemm._integrations.vllm import engine  # noqa: E402

engine.card_obstacle = lambda: None
native.limit = {"groups": 4096, "topk": 128, "moe_row": 32768}.get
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


class Engine:
    """A model as a worker would load it. `options` are those of `vllm.LLM`."""

    def __init__(self, folder, compiled=False, rendezvous=None, **options):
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
            distributed.destroy_model_parallel()
            distributed.initialize_model_parallel(size)
            self.model = get_model(vllm_config=self.config)
        for module in self.model.modules():
            if isinstance(module, Attention):
                module.impl.forward = attend

    @contextlib.contextmanager
    def running(self):
        with set_current_vllm_config(self.config), torch.no_grad():
            yield

    def call(self, module, *args):
        with self.running(), set_forward_context(None, self.config, num_tokens=len(args[0])):
            return module(*args)

    def hidden_states(self, tokens):
        return self.call(self.model, tokens, torch.arange(len(tokens)))
