"""The quantized experts of a mixture-of-experts layer."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qgemm._core import parts
from qgemm._core.epilogue import ExpertGate
from qgemm._core.formats import ALL_SCHEMES, Scheme
from qgemm._ops import plain_parts, scheme_moe
from qgemm.nn._float_layers import (
    BIAS,
    DOWN,
    GATE_UP,
    NORM,
    UP,
    Arithmetic,
    take_over,
    with_parameters,
)
from qgemm.nn._prepacked import stored
from qgemm.nn._recognize import recognize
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
        buffers, bias = self._sharding.local(self) if self._sharding else (self._buffers, self.bias)
        return dict(stored(buffers)), bias, buffers.get(ORDER)

    def extra_repr(self) -> str:
        return f"shape={self._shape}, bias={self.bias is not None}"


class Experts(nn.Module):
    """A MoE layer after its router, with quantized and frozen weights. It calls `fused_moe`.

    `from_float` makes one from trained experts. The constructor makes one of zeros, to be filled
    by `load_state_dict`; its `dtype` is that of the biases, and its other options are those of
    `fused_moe`. A format that `fused_moe` lacks gives the nearest that it has, such as `"int8"`
    for `"int8_azp"`.

    Attributes:
        gate_up_proj: holds `weight` [experts, 2 * intermediate_size, hidden_size], the gate's rows
            first, and `weight_scale` and `bias`: those of a `Linear`, stacked.
        up_proj: in its place, with half the rows, if the experts have no gate.
        down_proj: the same, with `weight` [experts, hidden_size, intermediate_size].
    """

    # The defaults serve layers that were pickled without these.
    gated, clamp, weighted_inputs = True, "input", False
    gate_limit: float | None = None
    up_limit: float | None = None
    _hollow: Any = None  # the float module without its weights, to dequantize into

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        format: str | Scheme = "fp8",
        *,
        activation: str = "silu",
        gated: bool = True,
        gate_limit: float | None = None,
        up_limit: float | None = None,
        clamp: str = "input",
        weighted_inputs: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(
            num_experts=num_experts, hidden_size=hidden_size, intermediate_size=intermediate_size
        )
        gate = ExpertGate(activation, gated, gate_limit, up_limit, clamp)
        gate.check()
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        scheme = scheme_named(format).experts
        self.format = scheme.base
        self.activation, self.gated, self.gate_limit, self.up_limit, self.clamp = gate
        self.weighted_inputs = weighted_inputs
        first = GATE_UP if gated else UP
        self._float_layout = Arithmetic(activation, False, False, gated, names=(first, DOWN))

        options, channels = (bias, scheme, device, dtype), gate.halves * intermediate_size
        self.add_module(first, Stack((num_experts, channels, hidden_size), *options))
        self.down_proj = Stack((num_experts, hidden_size, intermediate_size), *options)

    @classmethod
    def like(
        cls, experts: nn.Module, format: str | Scheme = "fp8", intermediate_size: int | None = None
    ) -> "Experts":
        """What `from_float` makes, but on the meta device, for `load_state_dict` to assign to.

        A larger `intermediate_size` gives the stacks idle channels after the gate's and up's own.
        """
        layout = recognize(experts) if isinstance(experts, nn.Module) else None
        if layout is None:
            raise ValueError(
                f"experts is a {type(experts).__module__}.{type(experts).__name__}. It must be a "
                "module of stacked float weights, whose forward computes what fused_moe does."
            )
        (count, hidden, inner), tensors = layout.sizes(experts), dict(experts.named_parameters())
        kind = {"routed": cls, "dense": DenseExperts, "shared": SharedExperts}[layout.call]
        layer = kind(
            count,
            hidden,
            intermediate_size or inner,
            layout.names[0] + BIAS in tensors,
            format,
            **layout.gate._asdict(),
            weighted_inputs=layout.weighted_inputs,
            device="meta",
            dtype=tensors[layout.names[-1]].dtype,
        )
        layer.intermediate_size, layer._float_layout = inner, layout
        nothing = {name: torch.empty(0, device="meta") for name in tensors if NORM not in name}
        vars(layer)["_hollow"] = with_parameters(experts, nothing)  # which makes it no child
        if layout.norm_arguments:
            layer.add_module(NORM, experts.get_submodule(NORM))
        take_over(layer, experts)
        return layer

    @classmethod
    def from_float(cls, experts: nn.Module, format: str = "fp8") -> "Experts":
        """Quantize stacked experts, one at a time. The module is left as it is.

        Args:
            experts: a module like transformers' `MixtralExperts`, in bf16, fp16 or float32. The
                result is on its device.
            format: any of `Linear`'s.
        """
        layer = cls.like(experts, format)
        layout, tensors = layer._float_layout, dict(experts.named_parameters())
        down = tensors[layout.names[-1]]
        for name, stack in layer.stacks.items():
            scheme = ALL_SCHEMES[stack._scheme_name]
            held = parts.zeros(scheme.weight, stack._shape, down.device, down.dtype)
            for expert in range(layer.num_experts):
                # Gate and up are one matrix, so a block of scales may hold rows of both.
                weight, _ = layout.projection(experts, name, expert)
                for key, part in quantized_parts(weight, scheme.name).items():
                    held[key][expert] = part
            stack._hold(held)
            if (biases := layout.stacked(name, tensors, BIAS)) is not None:
                stack.bias = nn.Parameter(
                    biases.clone(memory_format=torch.contiguous_format), False
                )
        return layer

    @property
    def stacks(self) -> dict[str, Stack]:
        """The two projections, by their names."""
        return {name: getattr(self, name) for name in (GATE_UP if self.gated else UP, DOWN)}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (GATE_UP + BIAS, UP + BIAS, DOWN + BIAS):
            raise AttributeError(f"Quantized experts hold {name} as {name.replace('_b', '.b')}.")
        super().__setattr__(name, value)

    @property
    def power_of_two_scales(self) -> bool:
        """As for `Linear`."""
        return self.down_proj.power_of_two_scales

    @power_of_two_scales.setter
    def power_of_two_scales(self, wanted: bool) -> None:
        for stack in self.stacks.values():
            stack.power_of_two_scales = wanted

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[..., hidden_size] to the same shape and dtype.

        Args:
            hidden_states: bf16 or fp16, or float32, which is computed as bf16.
            top_k_index: each token's experts, [tokens, top_k].
            top_k_weights: what each one's result or input is multiplied by, [tokens, top_k].
        """
        if hidden_states.dim() > 2:
            rows = Experts.forward(self, hidden_states.flatten(0, -2), top_k_index, top_k_weights)
            return rows.view(hidden_states.shape)
        first, down = getattr(self, GATE_UP if self.gated else UP), self.down_proj
        (w13, w13_bias, order), (w2, w2_bias, _) = first.forward(), down.forward()
        x = hidden_states.bfloat16() if hidden_states.dtype == torch.float32 else hidden_states
        scheme = ALL_SCHEMES[first._scheme_name]
        if ("weight" in w13) != ("weight" in w2):  # one is prepacked, and the op needs both alike
            w13 = plain_parts(scheme, self.hidden_size, w13)
            w2 = plain_parts(
                scheme, (down._sharding.local_shape if down._sharding else down._shape)[-1], w2
            )
        weights, arguments = (scheme, w13, w2, w13_bias, w2_bias), self._float_layout.norm_arguments
        gate = ExpertGate(self.activation, self.gated, self.gate_limit, self.up_limit, self.clamp)
        options = gate, self.weighted_inputs
        if order is None and not arguments:
            out = scheme_moe(x, *weights, top_k_weights, top_k_index, *options)
            return out.to(hidden_states.dtype)

        # Each expert orders its columns or normalizes its result, so each choice becomes a token.
        check_width(x, self.hidden_size)
        ids, factors = top_k_index.reshape(-1, 1), top_k_weights.reshape(-1, 1)
        local = ids[:, 0].clamp(0, self.num_experts - 1)
        choices = x[:, None].expand(-1, top_k_index.shape[1], -1).flatten(0, 1)
        choices = choices if order is None else choices.gather(1, order[local].long())
        weighs_last = arguments and not self.weighted_inputs
        inner = torch.ones_like(factors) if weighs_last else factors
        out = scheme_moe(choices, *weights, inner, ids, *options).to(hidden_states.dtype)
        if arguments:
            out = getattr(self, NORM)(*(out, local)[:arguments])
            out = out * torch.where(ids == local[:, None], factors if weighs_last else 1, 0)
        return out.view(*top_k_index.shape, self.hidden_size).sum(1).to(hidden_states.dtype)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The float module's parameters go to the projections, which quantize them."""
        layout = self._float_layout
        if f"{prefix}{DOWN}.{ORDER}" in state_dict:
            raise ValueError(
                f"{prefix}{DOWN}.{ORDER} must be folded into the rows of {layout.first}."
            )
        own = {
            key.removeprefix(prefix): t for key, t in state_dict.items() if key.startswith(prefix)
        }
        if adapted := [key for key in own if "lora_" in key]:  # PEFT would drop it with a warning
            raise ValueError(
                f"{prefix}{adapted[0]} adapts quantized experts, which PEFT cannot do. Load the "
                "adapter before quantizing, or put 'experts' in skip."
            )
        for name, (suffix, key) in itertools.product(self.stacks, (("", "weight"), (BIAS, "bias"))):
            if (stack := layout.stacked(name, own, suffix)) is not None:
                state_dict[f"{prefix}{name}.{key}"] = stack
                for source in layout.sources(name):
                    del state_dict[prefix + source + suffix]
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        usual = ExpertGate()._asdict() | {"activation": None, "weighted_inputs": False}
        unusual = [name for name, value in usual.items() if getattr(self, name) != value]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in ("format", *unusual))


class DenseExperts(Experts):
    """Llama 4's, which may be given every expert's weighted copy of every token, and no routing."""

    def forward(self, hidden_states: Tensor, *routing: Tensor) -> Tensor:
        if routing:
            return super().forward(hidden_states, *routing)
        rows = hidden_states.reshape(self.num_experts, -1, self.hidden_size)
        ids = torch.arange(self.num_experts, device=rows.device)[:, None].expand(rows.shape[:2])
        if self.gated and self.activation != "swiglu_oai" and self.down_proj.bias is None:
            # A token that did not choose an expert is zeros, as are its result and its gradient.
            ids = torch.where((rows != 0).any(2), ids, -1)
        ids = ids.reshape(-1, 1)
        return super().forward(rows.flatten(0, 1), ids, torch.ones_like(ids, dtype=torch.float32))


class SharedExperts(Experts):
    """Inkling's, all of which take every token, with the weights `gammas` [..., experts]."""

    def forward(self, hidden_states: Tensor, gammas: Tensor) -> Tensor:  # type: ignore[override]
        weights = gammas.reshape(-1, self.num_experts)
        ids = torch.arange(self.num_experts, device=weights.device).expand(weights.shape)
        return super().forward(hidden_states, ids, weights)


def adapt_parent(parent: nn.Module) -> None:
    """Let Llama 4's block hand quantized experts its routing."""
    kind = type(parent)
    is_llama4 = kind.__name__ == "Llama4TextMoe" and kind.__module__.startswith("transformers.")
    if is_llama4 and isinstance(parent.experts, Experts):
        from qgemm.nn._llama4 import Llama4TextMoe

        parent.__class__ = Llama4TextMoe
