"""The quantized experts of a mixture-of-experts layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qgemm._core import checks, parts
from qgemm._core.epilogue import GATED_ACTIVATIONS
from qgemm._core.formats import ALL_SCHEMES, Scheme
from qgemm._ops import plain_parts, scheme_moe
from qgemm.nn._float_layers import DOWN, GATE_UP, Arithmetic, recognize, take_over
from qgemm.nn._prepacked import stored
from qgemm.nn._values import ORDER, quantized_parts
from qgemm.nn._weights import Weights, check_sizes, check_width, scheme_named


class Stack(Weights):
    """One projection of every expert."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # meant for the float stack's, so it would be lost
            raise AttributeError("A quantized projection has no data. Assign to its weight.")
        super().__setattr__(name, value)

    @property
    def dtype(self) -> torch.dtype:
        """A parent may ask for it, and for `device`, as of the parameter that this replaced."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._buffers["weight"].device

    def __getitem__(self, index: object) -> Tensor:
        return self.__torch_function__()

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Tensor:
        raise TypeError(
            "This projection of quantized experts is a module, and its weight has the values as "
            "[experts, out, in]. If the model computes with the float stack, put it in skip."
        )

    def forward(self) -> tuple[Mapping[str, Tensor], Tensor | None, Tensor | None]:
        """Its parts, bias and order. accelerate brings offloaded ones only to a `forward`."""
        return dict(stored(self._buffers)), self.bias, self._buffers.get(ORDER)

    def extra_repr(self) -> str:
        return f"shape={self._shape}, bias={self.bias is not None}"


class Experts(nn.Module):
    """A MoE layer after its router, with quantized and frozen weights. It calls `fused_moe`.

    `from_float` makes one from trained experts. The constructor makes one of zeros, to be filled
    by `load_state_dict`; its `dtype` is that of the biases. A format that `fused_moe` lacks gives
    the nearest that it has, such as `"int8"` for `"int8_azp"`.

    Attributes:
        gate_up_proj: holds `weight` [experts, 2 * intermediate_size, hidden_size], the gate's rows
            first, and `weight_scale` and `bias`: those of a `Linear`, stacked.
        down_proj: the same, with `weight` [experts, hidden_size, intermediate_size].
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        format: str | Scheme = "fp8",
        *,
        activation: str = "silu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(
            num_experts=num_experts, hidden_size=hidden_size, intermediate_size=intermediate_size
        )
        checks.one_of("activation", activation, GATED_ACTIVATIONS)
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        scheme = scheme_named(format).experts
        self.format = scheme.base
        self.activation = activation
        self._float_layout = Arithmetic(activation, transposed=False, interleaved=False)

        options = bias, scheme, device, dtype
        self.gate_up_proj = Stack((num_experts, 2 * intermediate_size, hidden_size), *options)
        self.down_proj = Stack((num_experts, hidden_size, intermediate_size), *options)

    @classmethod
    def from_float(cls, experts: nn.Module, format: str = "fp8") -> "Experts":
        """Quantize stacked experts, one at a time. The module is left as it is.

        Args:
            experts: a module like transformers' `MixtralExperts`, in bf16, fp16 or float32. The
                result is on its device.
            format: any of `Linear`'s.
        """
        arithmetic = recognize(experts) if isinstance(experts, nn.Module) else None
        if arithmetic is None:
            raise ValueError(
                f"experts is a {type(experts).__module__}.{type(experts).__name__}. It must be a "
                "module with the 3-D float parameters gate_up_proj and down_proj, whose "
                "forward(hidden_states, top_k_index, top_k_weights) computes what fused_moe does."
            )
        down, bias = arithmetic.projection(experts, DOWN, 0)
        layer = cls(
            len(experts.get_parameter(DOWN)),
            down.shape[0],
            down.shape[1],
            bias is not None,
            format,
            activation=arithmetic.activation,
            device="meta",
            dtype=down.dtype,
        )
        for name, stack in ((GATE_UP, layer.gate_up_proj), (DOWN, layer.down_proj)):
            scheme = ALL_SCHEMES[stack._scheme_name]
            held = parts.zeros(scheme.weight, stack._shape, down.device, down.dtype)
            for expert in range(layer.num_experts):
                # Gate and up are one matrix, so a block of scales may hold rows of both.
                weight, _ = arithmetic.projection(experts, name, expert)
                for key, part in quantized_parts(weight, scheme.name).items():
                    held[key][expert] = part
            stack._hold(held)
            if bias is not None:
                biases = arithmetic.stacked(name, getattr(experts, f"{name}_bias").detach())
                stack.bias = nn.Parameter(
                    biases.clone(memory_format=torch.contiguous_format), False
                )
        layer._float_layout = arithmetic
        take_over(layer, experts)
        return layer

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (f"{GATE_UP}_bias", f"{DOWN}_bias"):
            raise AttributeError(f"Quantized experts hold {name} as {name.replace('_b', '.b')}.")
        super().__setattr__(name, value)

    @property
    def power_of_two_scales(self) -> bool:
        """As for `Linear`."""
        return self.gate_up_proj.power_of_two_scales

    @power_of_two_scales.setter
    def power_of_two_scales(self, wanted: bool) -> None:
        self.gate_up_proj.power_of_two_scales = self.down_proj.power_of_two_scales = wanted

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[tokens, hidden_size] to the same shape and dtype.

        Args:
            hidden_states: bf16 or fp16, or float32, which is computed as bf16.
            top_k_index: each token's experts, [tokens, top_k].
            top_k_weights: what each one's result is multiplied by, [tokens, top_k].
        """
        gate_up = self.gate_up_proj
        (w13, w13_bias, order), (w2, w2_bias, _) = gate_up.forward(), self.down_proj.forward()
        x = hidden_states.bfloat16() if hidden_states.dtype == torch.float32 else hidden_states
        scheme = ALL_SCHEMES[gate_up._scheme_name]
        if ("weight" in w13) != ("weight" in w2):  # one is prepacked, and the op needs both alike
            w13 = plain_parts(scheme, self.hidden_size, w13)
            w2 = plain_parts(scheme, self.down_proj._shape[-1], w2)
        weights = scheme, w13, w2, w13_bias, w2_bias
        if order is None:
            out = scheme_moe(x, *weights, top_k_weights, top_k_index, self.activation)
        else:  # each expert takes the columns in its own order, so each choice becomes a token
            check_width(x, self.hidden_size)
            columns = order[top_k_index.clamp(0, self.num_experts - 1)].long()
            choices = x[:, None].expand(columns.shape).gather(2, columns).flatten(0, 1)
            routing = top_k_weights.reshape(-1, 1), top_k_index.reshape(-1, 1)
            out = (
                scheme_moe(choices, *weights, *routing, self.activation).view(columns.shape).sum(1)
            )
        return out.to(hidden_states.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The float module's parameters go to the projections, which quantize them."""
        if f"{prefix}{DOWN}.{ORDER}" in state_dict:
            raise ValueError(f"{prefix}{DOWN}.{ORDER} must be folded into the rows of {GATE_UP}.")
        for name in GATE_UP, DOWN:
            for theirs, ours in (name, f"{name}.weight"), (f"{name}_bias", f"{name}.bias"):
                if prefix + theirs in state_dict:
                    stack = state_dict.pop(prefix + theirs)
                    state_dict[prefix + ours] = self._float_layout.stacked(name, stack)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"format={self.format!r}, activation={self.activation!r}"
