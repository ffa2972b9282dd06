"""`qgemm compare`: runs a model in 16 bits and quantized, and sets the results side by side."""

import argparse
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from qgemm._cli.console import CommandError, first_line, table
from qgemm._cli.devices import backend_summary, best_device, device_name
from qgemm._cli.model import QUANTIZED, TextModel, load
from qgemm._cli.timing import CaptureError, time_eagerly, time_runs, wall_microseconds

_DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_FIGURE_FORMATS = {"same top token": ".1%", "KL divergence": ".4f", "perplexity": ".2f"}


@dataclass
class Result:
    """What one form of the model did."""

    name: str  # the format, or the 16-bit dtype
    quantized_layers: int
    weight_bytes: int
    agreement: dict[str, float]
    eager_microseconds: float
    graph_microseconds: float | None  # None on a CPU, or if the model cannot be captured


def run(arguments: argparse.Namespace) -> None:
    # Their advice is for those who train or generate, and `load` reports the faults that matter.
    transformers.logging.set_verbosity_error()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()

    device = best_device()
    text_model = load(arguments.model)
    formats = text_model.formats(arguments.formats)
    passages, length = text_model.tokens.shape
    print(f"model:   {arguments.model} ({type(text_model.model).__name__})")
    if text_model.quantized is not None:
        print(
            f"         quantized already, so {_DTYPE_NAMES[text_model.dtype]} has its codes' values"
        )
    print(f"input:   {passages} passages of {length} tokens")
    print(f"device:  {device_name(device)}")
    print(f"backend: {backend_summary(device)}\n", flush=True)

    steps = compare(text_model, formats, device)
    bar = tqdm(steps, total=1 + len(formats), unit="run", leave=False, disable=None)
    try:
        with logging_redirect_tqdm([logging.getLogger("qgemm.nn")]):
            results = list(bar)
    # A model that takes more than text fails in its own code, with any of these.
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise CommandError(f"cannot run {arguments.model}: {first_line(error)}") from error
    print(f"{_table(results)}\n\n{_timing_note(results, device)}")


def compare(
    text_model: TextModel, formats: Sequence[str], device: torch.device
) -> Iterator[Result]:
    """Yield the 16-bit model's result, then each format's. One model at a time is on `device`."""
    tokens = text_model.tokens.to(device)
    baseline: Tensor | None = None

    def measure(format: str | None) -> Result:
        nonlocal baseline
        model = text_model.variant(format, device)
        output, eager, graph = _run_and_time(lambda batch: text_model.forward(model, batch), tokens)
        baseline = output if baseline is None else baseline
        return Result(
            name=format or _DTYPE_NAMES[text_model.dtype],
            quantized_layers=sum(isinstance(layer, QUANTIZED) for layer in model.modules()),
            weight_bytes=_weight_bytes(model),
            agreement=text_model.agreement(output, baseline),
            eager_microseconds=eager,
            graph_microseconds=graph,
        )

    return map(measure, [None, *formats])


def _run_and_time(
    forward: Callable[[Tensor], Tensor], tokens: Tensor
) -> tuple[Tensor, float, float | None]:
    """The output on the CPU, and a pass's microseconds called eagerly and replayed as a graph."""
    if not tokens.is_cuda:
        # A pass takes seconds here, so the one that gives the output is the one that is timed.
        outputs = []
        forward(tokens[:1, :8])
        elapsed = wall_microseconds(lambda: outputs.append(forward(tokens)), tokens.device)
        return outputs[0], elapsed, None

    output = forward(tokens).cpu()
    runs = {"model": lambda _: forward(tokens)}
    eager = time_eagerly(runs, tokens.device)["model"]
    try:
        return output, eager, time_runs(runs, tokens.device, launches=1)["model"]
    except CaptureError:
        return output, eager, None


def _weight_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in itertools.chain(model.parameters(), model.buffers()))


def _table(results: list[Result]) -> str:
    def row(label: str, cell: Callable[[Result], str]) -> list[str]:
        return [label, *map(cell, results)]

    def figure_row(name: str) -> list[str]:
        return row(name, lambda r: format(r.agreement[name], _FIGURE_FORMATS.get(name, ".5f")))

    rows = [
        row("", lambda r: r.name),
        *map(figure_row, results[0].agreement),
        row("quantized layers", lambda r: str(r.quantized_layers)),
        row("weights, MB", lambda r: f"{r.weight_bytes / 1e6:.1f}"),
        row("eager time, ms", lambda r: _milliseconds(r.eager_microseconds)),
    ]
    if any(result.graph_microseconds for result in results):
        rows.append(row("graph time, ms", lambda r: _milliseconds(r.graph_microseconds)))
    return table(rows)


def _milliseconds(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds / 1e3:.{3 if microseconds < 1e5 else 0}f}"


def _timing_note(results: list[Result], device: torch.device) -> str:
    if device.type != "cuda":
        return "Times are of one pass. A CPU shows the formats' accuracy and size, not their speed."
    if all(result.graph_microseconds for result in results):
        return "Graph time is a pass replayed as a CUDA graph. Eager time adds Python's overhead."
    return "A CUDA graph cannot hold this model's pass. Eager time includes Python's overhead."
