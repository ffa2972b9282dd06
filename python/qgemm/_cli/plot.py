"""Plots time against M: a panel for each layer, a line for each contender."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator, StrMethodFormatter

from qgemm._cli.timing import Timings

SUFFIXES = tuple(f".{name}" for name in FigureCanvasBase.get_supported_filetypes())

_PANEL_INCHES = (4.6, 3.4)
_MARKERS = "osD^vP*X"


def plot_times(
    timings: Timings,
    path: Path | str,
    *,
    title: str = "",
    floor: Callable[[int, int, int], float] | None = None,
) -> Figure:
    """Save the plot to `path`, in the format that its suffix names.

    Args:
        timings: a contender may be missing at some shapes. The first is drawn on top.
        path: the file to write.
        title: the heading over all panels.
        floor: the least microseconds possible for M, N and K, drawn as a dashed line.
    """
    layers: dict[tuple[int, int], dict[int, Mapping[str, float]]] = defaultdict(dict)
    for (m, n, k), times in timings.items():
        layers[n, k][m] = times
    contenders = list(dict.fromkeys(name for times in timings.values() for name in times))

    columns = len(layers) if len(layers) <= 3 else math.ceil(math.sqrt(len(layers)))
    rows = math.ceil(len(layers) / columns)
    width, height = _PANEL_INCHES
    figure = Figure(figsize=(width * columns + 1, height * rows + 0.8), layout="constrained")
    for index, ((n, k), times_by_m) in enumerate(layers.items(), start=1):
        axes = figure.add_subplot(rows, columns, index, title=f"N = {n}, K = {k}")
        ms = sorted(times_by_m)
        _draw_contenders(axes, times_by_m, contenders)
        if floor is not None:
            axes.plot(ms, [floor(m, n, k) for m in ms], "--", color="0.4", label="floor")
        _draw_scales(axes, ms)

    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=3 * columns)
    figure.suptitle(title)
    figure.savefig(path, dpi=130)
    return figure


def _draw_contenders(
    axes: Axes, times_by_m: Mapping[int, Mapping[str, float]], contenders: list[str]
) -> None:
    for rank, name in enumerate(contenders):
        ms = sorted(m for m, times in times_by_m.items() if name in times)
        axes.plot(
            ms,
            [times_by_m[m][name] for m in ms],
            label=name,
            color=f"C{rank}",
            marker=_MARKERS[rank % len(_MARKERS)],
            markersize=4,
            zorder=2 + len(contenders) - rank,
        )


def _draw_scales(axes: Axes, ms: list[int]) -> None:
    axes.set(xscale="log", yscale="log", xlabel="M (tokens)", ylabel="microseconds")
    axes.set_xticks(ms, [str(m) for m in ms], fontsize="small", rotation=45)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="0.9")
