"""Decides what becomes of each tensor in a checkpoint, and checks them all before any is loaded."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from qgemm._checkpoints import (
    CONV1D_TRANSPOSED,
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
    empty_linear,
    float_experts,
    values,
)
from qgemm._convert import SKIPPED, Formats, find_layers, format_of, format_patterns, log_exemptions
from qgemm._core.formats import SCHEMES, Format, Scheme
from qgemm._integrations.transformers.experts import ExpertFiles
from qgemm._integrations.transformers.names import Names
from qgemm.nn import Experts

logger = logging.getLogger("qgemm.hf")

# The scales of attention and its cache, behind the name of the attention module.
_CACHE = re.compile(
    r"(.+?)(\.attn|\.[qkv]_proj)?\.((q|k|v|kv|prob)_(scale|zero_point)|(prob_)?output_scale)"
)
# For a device, it gives a quantized layer, or float tensors by their names in the model.
Builder = Callable[[Any], nn.Module | dict[str, Tensor]]
_Widened = tuple[Matrix, Format, bool]  # and whether its values are transposed


class Plan:
    """Quantized layers, and experts, are built from the mapped files.

    transformers loads the rest, and hands over the float layers that are to be quantized.

    Attributes:
        schemes: that of each layer that ends up quantized, by its name in the model.
        owners: that name, by the name of each of the float layer's tensors.
        experts: those that are quantized as they load: their matrices, outline and empty layer.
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
        self.experts: dict[str, tuple[list[Matrix], Outline, Experts]] = {}
        self._layers = by_layer(tensors)
        reader = reader if reader and reader.targets else None
        self._files = ExpertFiles(names, self._layers, reader)
        self._given: set[str] = set()  # the model's tensors that the files hold
        quantized = [s for s in self._layers.values() if reader and reader.is_quantized(s)]
        experts = (key for key, name in self._files.owners.items() if name in self._files.quantized)
        self._check_unconverted({*experts, *(stored.name for stored in quantized)})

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
            reasons = {site.exemption for site in sites} - {SKIPPED}
            if reasons and None not in reasons:
                raise ValueError(
                    f"No layer of {type(self.model).__name__} would be quantized "
                    f"({'; '.join(sorted(map(str, reasons)))})."
                )
            self._quantize({name: SCHEMES[each] for name, each in formats.items() if each})
        self.owners = {key: name for name in self.schemes for key in names.tensors_of(name)}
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
        for name in self._files.in_files:
            if name in self.schemes or self._files.need_stacking(name):
                self._take_experts(name)

    def _keep_codes(self, reader: Reader, quantized: list[Stored]) -> None:
        widened: dict[str, dict[str, _Widened]] = defaultdict(dict)
        for name in reader.rounded_experts:
            if name not in self.names.stacks.values():
                raise ValueError(
                    f"config.json has a format for experts {name}. The model has none."
                )
            if self._exemptions[name] is None:
                self.schemes[name] = reader.targets[name].scheme.experts
        for name in self._files.in_files:
            is_quantized = name in self._files.quantized or name in self.schemes
            if is_quantized or self._files.need_stacking(name):
                self._take_experts(name)
        for stored in quantized:
            if stored.name in self._files.owners:
                continue
            key, pattern = self.names.destination(stored.path("weight"))
            if key is None:  # such as DeepSeek's layer for speculative decoding
                continue
            name = key.rpartition(".")[0]
            module, shape = self.model.get_submodule(name), self.names.state[key].shape
            if len(shape) != 2:
                raise ValueError(
                    f"{stored.name} is quantized, and is part of {key}, of shape {tuple(shape)}. "
                    "Only matrices, and experts that qgemm.nn.Experts can run, load from codes."
                )
            is_conv1d = name in self._exemptions and not isinstance(module, nn.Linear)
            if is_turned := reader.is_own and is_conv1d:
                stored |= {part: stored[part].t() for part in stored.keys() & CONV1D_TRANSPOSED}
                shape = shape[::-1]
            known = None if pattern else (shape[0], shape[1])
            layer = reader.scheme_of(stored, name, type(module).__name__, known)
            is_linear = is_turned or isinstance(module, nn.Linear)
            if known and is_linear and self._exemptions.get(name, "") is None:
                self._take_linear(reader, name, stored, layer, known)
                continue
            matrix = reader.weight(stored, layer, known or reader.shape(stored, layer.stored))
            widened[key][stored.path("weight")] = matrix, layer.scheme.weight, is_turned
            stored.used |= stored.keys() & {"bias"}  # by transformers
            reader.inputs(stored, layer, needed=False)
            self.claims |= {stored.path(part): key for part in stored if part != "bias"}
        self._dequantize(widened)

    def _take_linear(
        self, reader: Reader, name: str, stored: Stored, layer: LayerScheme, shape: tuple[int, int]
    ) -> None:
        scheme, module = layer.scheme, self.model.get_submodule(name)
        matrix = reader.weight(stored, layer, shape)
        matrix = matrix.joined(stored.bias(shape[0], module.bias is not None))
        # A `Conv1D` has no static form, so it scales each token.
        is_w8a8 = scheme.activation is not None and not scheme.weight.sparse
        inputs = reader.inputs(stored, layer, needed=is_w8a8 and isinstance(module, nn.Linear))
        empty = empty_linear(module, scheme, is_static=bool(inputs))
        build = functools.partial(build_linear, stored.name, matrix.joined(inputs), empty)
        self.schemes[name] = scheme
        self._claim(name, map(stored.path, stored), build)

    def _take_experts(self, name: str) -> None:
        exemption, in_files = self._exemptions.get(name), self._files.in_files[name]
        outline = Outline.of(self.model.get_submodule(name))
        if outline is None or exemption not in (None, SKIPPED):
            raise ValueError(
                f"{in_files} holds experts that qgemm.nn.Experts cannot run ({exemption})."
            )
        if (found := self._files.read(name, outline)) is None:
            return
        scheme = found.layer.scheme if found.layer else self.schemes.get(name)

        def in_floats(device: Any) -> State:
            format = found.layer and found.layer.scheme.weight
            stacks = float_experts(found.matrices, format, outline, device)
            return {f"{name}.{key}": tensor for key, tensor in stacks.items()}

        if scheme is None or exemption is not None:
            self._claim(name, found.paths, in_floats)
            return
        check_orders(in_files, found.matrices, outline)
        self.schemes[name], empty = scheme.experts, outline.empty(scheme)
        if found.layer is None:
            self.experts[name] = found.matrices, outline, empty
        build = functools.partial(build_experts, found.matrices, scheme, outline, empty)
        self._claim(name, found.paths, build)

    def _claim(self, name: str, paths: Iterable[str], build: Builder) -> None:
        first, *_ = keys = self.names.tensors_of(name)
        self.builders[first] = build
        self.claims |= dict.fromkeys(paths, first)
        self._given.update(keys)

    def _dequantize(self, widened: dict[str, dict[str, _Widened]]) -> None:
        """Plan for quantized weights that the model needs in floats, or that it converts."""

        def build(key: str, floats: State, device: Any) -> State:
            dtype = self.names.state[key].dtype
            made = {}
            for path, (matrix, format, is_turned) in widened[key].items():
                weight = values(matrix, format, dtype, device)
                made[path] = weight.t().contiguous() if is_turned else weight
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
