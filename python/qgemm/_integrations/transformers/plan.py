"""Decides what becomes of each tensor in a checkpoint, and checks them all before any is loaded."""

import functools
import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from qgemm._checkpoints import (
    LayerScheme,
    Matrix,
    Outline,
    Reader,
    State,
    Stored,
    build_experts,
    build_linear,
    by_layer,
    check_orders,
    check_values,
    float_experts,
    values,
)
from qgemm._convert import SKIPPED, Formats, find_layers, format_of, format_patterns, log_exemptions
from qgemm._core.checks import FLOATS
from qgemm._core.formats import SCHEMES, Format, Scheme
from qgemm._integrations.transformers.names import Names, each_projection
from qgemm.nn import DOWN

logger = logging.getLogger("qgemm.hf")

# The scales of attention and its cache, behind the name of the attention module.
_CACHE = re.compile(
    r"(.+?)(\.attn|\.[qkv]_proj)?\.((q|k|v|kv|prob)_(scale|zero_point)|(prob_)?output_scale)"
)
# For a device, it gives a quantized layer, or float tensors by their names in the model.
Builder = Callable[[Any], nn.Module | dict[str, Tensor]]


class Plan:
    """Quantized layers, and experts that are stored one by one, are built from the mapped files.

    transformers loads the rest, and hands over the float layers that are to be quantized.

    Attributes:
        schemes: that of each layer that ends up quantized, by its name in the model.
        builders: by the name of one of the model's tensors that each replaces or gives.
        claims: that name, for each of the files' tensors that transformers must leave alone.
        cache_scales: the files' scales for the KV cache, which only a save needs.
    """

    def __init__(
        self,
        names: Names,
        tensors: dict[str, Tensor],
        reader: Reader | None,
        format: Formats,
        skip: tuple[str, ...],
    ) -> None:
        self.names, self.model, self._tensors = names, names.model, tensors
        self.schemes: dict[str, Scheme] = {}
        self.builders: dict[str, Builder] = {}
        self.claims: dict[str, str] = {}
        self._reader, self._layers = reader, by_layer(tensors)
        self._given: set[str] = set()  # the model's tensors that the files hold
        quantized = [s for s in self._layers.values() if reader and reader.is_quantized(s)]
        self._check_unconverted({stored.name for stored in quantized})

        ties = {key.rpartition(".")[0] for pair in self._ties() for key in pair}
        sites = [
            site._replace(exemption="tied to another layer")
            if site.exemption is None and (site.names[1:] or site.names[0] in ties)
            else site
            for site in find_layers(self.model, skip)
        ]
        patterns = format_patterns(format)
        formats = {site.names[0]: format_of(patterns, site.names) for site in sites}
        sites = [
            site if reader or formats[site.names[0]] else site._replace(exemption=SKIPPED)
            for site in sites
        ]
        self._exemptions = {name: site.exemption for site in sites for name in site.names}
        if reader is not None:
            self._keep_codes(reader, quantized)
        else:
            log_exemptions(sites)
            self._quantize({name: SCHEMES[each] for name, each in formats.items() if each})
        self.cache_scales = self._take_cache_scales()
        rest = {key: t.to("meta") for key, t in tensors.items() if key not in self.claims}
        self._check_floats(rest)

    def check_values(self) -> None:
        """It comes last, as it alone reads the weights. The smallest tensors go first."""
        for stored in self._live():
            for path in stored.unexplained():
                if self.names.destination(path)[0] is None:
                    raise ValueError(
                        f"The checkpoint has {path}, but config.json gives that layer no scheme "
                        "that uses it. Restore the quantization_config that it was saved with."
                    )
        used = {s.path(key): s[key] for s in self._layers.values() for key in s.used}
        for path in sorted(used, key=lambda path: used[path].nbytes):
            check_values(path, used[path])

    def check_complete(self) -> None:
        """transformers would fill a missing tensor with random values."""
        given = self._given.union(*(pair for pair in self._ties() if self._given & set(pair)))
        optional = self.model._keys_to_ignore_on_load_missing or ()
        absent = (key for key in self.names.state if key not in given)
        if missing := sorted(key for key in absent if not any(re.search(p, key) for p in optional)):
            more = f", nor {len(missing) - 1} more tensors" if missing[1:] else ""
            raise ValueError(f"The checkpoint has no {missing[0]}{more}.")

    def _live(self) -> list[Stored]:
        """The files' modules with a matrix that the model has. It may lack whole layers."""
        return [
            stored
            for stored in self._layers.values()
            if stored.used
            or stored.keys() == {"scales"}  # AWQ's, which divide an activation function's result
            or any(
                t.dim() > 1 and self.names.destination(stored.path(k))[0] for k, t in stored.items()
            )
        ]

    def _take_cache_scales(self) -> dict[str, Tensor]:
        scales, parents = {}, {stored.name.rpartition(".")[0] for stored in self._live()}
        for path, tensor in self._tensors.items():
            match = _CACHE.fullmatch(path)
            if (
                match
                and parents & {match[1], match[1] + (match[2] or "")}
                and not self.names.destination(path)[0]
            ):
                if not tensor.float().isfinite().all():
                    raise ValueError(f"{path} holds NaN or an infinity. Scales must be finite.")
                scales[path] = tensor.clone()
        # transformers would report them as unexpected.
        self.claims |= dict.fromkeys(scales, next(iter(self.builders))) if self.builders else {}
        return scales

    def _quantize(self, schemes: dict[str, Scheme]) -> None:
        self.schemes = {name: each for name, each in schemes.items() if not self._exemptions[name]}
        # transformers would stack a layer's experts in 16 bits first.
        for name, stack, spelling in dict.fromkeys(
            filter(None, map(self.names.experts_of, self._layers))
        ):
            if spelling and name in self.schemes:
                self._take_experts(name, stack, spelling, LayerScheme(schemes[name].name))

    def _keep_codes(self, reader: Reader, quantized: list[Stored]) -> None:
        widened: dict[str, dict[str, tuple[Matrix, Format]]] = defaultdict(dict)
        for stored in quantized:
            if stored.path(next(iter(stored))) in self.claims:
                continue
            if found := self.names.experts_of(stored.name):
                in_model = found[0] + stored.name.removeprefix(found[1])
                self._take_experts(*found, reader.scheme_of(stored, in_model))
                continue
            key, pattern = self.names.destination(stored.path("weight"))
            if key is None:  # such as DeepSeek's layer for speculative decoding
                continue
            name = key.rpartition(".")[0]
            layer, module = reader.scheme_of(stored, name), self.model.get_submodule(name)
            if (
                not pattern
                and self._exemptions.get(name, "") is None
                and isinstance(module, nn.Linear)
            ):
                self._take_linear(reader, name, stored, layer)
            elif self.names.state[key].dim() == 2:
                format = layer.scheme.weight
                shape = reader.shape(stored, format) if pattern else self.names.state[key].shape
                widened[key][stored.path("weight")] = reader.weight(stored, layer, shape), format
                stored.used |= stored.keys() & {"bias"}  # by transformers
                reader.inputs(stored, layer, needed=False)
                self.claims |= {stored.path(part): key for part in stored if part != "bias"}
            else:
                raise ValueError(
                    f"{stored.name} is among experts that qgemm.nn.Experts cannot run."
                )
        self._dequantize(widened)

    def _take_linear(self, reader: Reader, name: str, stored: Stored, layer: LayerScheme) -> None:
        scheme, module = layer.scheme, self.model.get_submodule(name)
        n, k = module.weight.shape
        matrix = reader.weight(stored, layer, (n, k)).joined(
            stored.bias(n, module.bias is not None)
        )
        is_w8a8 = scheme.activation is not None and not scheme.weight.sparse
        matrix = matrix.joined(reader.inputs(stored, layer, needed=is_w8a8))
        build = functools.partial(build_linear, stored.name, matrix, scheme, module)
        self.schemes[name] = scheme
        self._claim(name, "weight", [stored], build)

    def _take_experts(
        self, name: str, stack: str, spelling: tuple[str, ...], layer: LayerScheme
    ) -> None:
        scheme, exemption = layer.scheme, self._exemptions.get(name)
        outline = Outline.of(self.model.get_submodule(name))
        if outline is None or exemption not in (None, SKIPPED):
            raise ValueError(f"{stack} holds experts that qgemm.nn.Experts cannot run.")
        reader, sources, projections = self._reader, [], []
        if reader is not None and not spelling:
            sources = [self._layers[stack]]
            projections = reader.stack(sources[0], outline.experts, outline.hidden, outline.inner)
        parts = each_projection(stack, outline.experts, spelling)
        for part, shape in zip(parts, itertools.cycle(outline.shapes)):
            sources.append(stored := self._layers.get(part, Stored(part)))
            if reader is None:
                matrix = Matrix({"weight": stored.read(["weight"], FLOATS, [shape])}, shape[1])
            else:
                matrix = reader.weight(stored, layer, shape)
                reader.inputs(stored, layer, needed=False)
            projections.append(matrix.joined(stored.bias(shape[0], outline.is_biased)))

        def dequantized(device: Any) -> State:
            stacks = float_experts(projections, scheme.weight, outline, device)
            return {f"{name}.{key}": tensor for key, tensor in stacks.items()}

        if exemption is None:
            check_orders(stack, projections)
            self.schemes[name] = scheme.experts
        build = functools.partial(build_experts, projections, scheme, outline)
        self._claim(name, DOWN, sources, build if exemption is None else dequantized)

    def _claim(self, name: str, parameter: str, sources: list[Stored], build: Builder) -> None:
        self.builders[f"{name}.{parameter}"] = build
        self.claims |= {s.path(key): f"{name}.{parameter}" for s in sources for key in s}
        self._given.update(self.model.get_submodule(name).state_dict(prefix=f"{name}."))

    def _dequantize(self, widened: dict[str, dict[str, tuple[Matrix, Format]]]) -> None:
        """Plan for quantized weights that the model needs in floats, or that it converts."""

        def build(key: str, floats: State, device: Any) -> State:
            dtype = self.names.state[key].dtype
            made = {path: values(*how, dtype, device) for path, how in widened[key].items()}
            return self.names.converted(made | {k: t.to(device, dtype) for k, t in floats.items()})

        joined: dict[str | None, State] = defaultdict(dict)  # floats that go into the same tensors
        for path in self._tensors.keys() - self.claims.keys() if widened else ():
            joined[self.names.destination(path)[0]][path] = self._tensors[path]
        for key in widened:
            self.builders[key] = functools.partial(build, key, joined[key])
            self.claims |= dict.fromkeys(joined[key], key)
            self._check_shapes(self.builders[key]("meta"))
        if forced := [
            key for key in widened if self._exemptions.get(key.rpartition(".")[0]) != SKIPPED
        ]:
            names = (path.removesuffix(".weight") for key in forced for path in widened[key])
            logger.warning("Dequantized, as the model needs their weights: %s", ", ".join(names))

    def _check_unconverted(self, quantized: set[str]) -> None:
        """It comes first, since finding the layers takes memory for each expert in the config."""
        for path, tensor in self._tensors.items():
            if path.rpartition(".")[0] not in quantized:
                name, pattern = self.names.destination(path)
                self._check_shapes({name: tensor} if name and not pattern else {})

    def _check_floats(self, tensors: dict[str, Tensor]) -> None:
        for path, tensor in tensors.items():
            is_packed = path.endswith(".weight") and not tensor.is_floating_point()
            name = self.names.destination(path)[0] if tensor.itemsize == 1 or is_packed else None
            if name and self.names.state[name].is_floating_point():
                raise ValueError(
                    f"{path} has dtype {tensor.dtype}, but it is not the weight of a linear layer "
                    "or of one expert under a quantization_config."
                )
        self._check_shapes(self.names.converted(tensors))

    def _check_shapes(self, tensors: Any) -> None:
        for key, tensor in tensors.items():
            if key in self.names.state and tensor.shape != (wanted := self.names.state[key].shape):
                raise ValueError(
                    f"{key} has shape {tuple(tensor.shape)}. It must be {tuple(wanted)}."
                )
        self._given.update(tensors)

    def _ties(self) -> list[tuple[str, str]]:
        """transformers ties tensors only once they are loaded."""
        return list(self.model.all_tied_weights_keys.items())
