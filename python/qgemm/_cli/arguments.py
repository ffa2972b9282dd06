"""The command line's grammar."""

import argparse
from pathlib import Path
from typing import NoReturn

import qgemm
from qgemm._core.formats import SCHEMES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_FORMAT = "fp8"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the usage text that argparse puts before it."""
        self.exit(2, f"{self.prog}: {message}\n")


def grammar() -> argparse.ArgumentParser:
    parser = _Parser(prog="qgemm", description="Quantized matrix multiplication for PyTorch.")
    parser.add_argument("--version", action="version", version=f"qgemm {qgemm.__version__}")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="{info,quantize,compare,bench}"
    )

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    command("info", "show versions, devices, and the backend that serves each")

    quantize = command("quantize", "convert a 16-bit checkpoint, without loading the model")
    quantize.add_argument(
        "model", metavar="MODEL", help="a model's name on the Hugging Face hub, or its folder"
    )
    quantize.add_argument("out", type=Path, metavar="OUT", help="the folder to write")
    quantize.add_argument(
        "--format",
        default=DEFAULT_FORMAT,
        choices=SCHEMES,
        metavar="F",
        help="one of %(choices)s (default: %(default)s)",
    )
    quantize.add_argument(
        "--skip",
        nargs="*",
        default=["lm_head"],
        metavar="PATTERN",
        help="layers to leave in 16 bits (default: lm_head)",
    )

    compare = command("compare", "run a model in 16 bits and quantized, and compare the two")
    compare.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        metavar="MODEL",
        help="a text model's name on the Hugging Face hub, or its folder (default: %(default)s)",
    )
    compare.add_argument(
        "--format",
        dest="formats",
        nargs="+",
        action="extend",
        choices=SCHEMES,
        metavar="F",
        help=f"any of %(choices)s (default: {DEFAULT_FORMAT}, or a quantized model's own)",
    )

    bench = command("bench", "time qgemm beside torch's 16-bit and FP8 GEMMs")
    bench.add_argument(
        "--shapes",
        nargs="+",
        action="extend",
        type=_shape,
        metavar="M,N,K",
        help="tokens, output channels and inner size (default: a sweep that suits the device)",
    )
    bench.add_argument(
        "--format",
        default=DEFAULT_FORMAT,
        choices=SCHEMES,
        metavar="F",
        help="one of %(choices)s (default: %(default)s)",
    )
    bench.add_argument("--plot", type=Path, metavar="FILE", help="save a plot of time against M")
    bench.add_argument("--json", type=Path, metavar="FILE", help="save the times as JSON")
    return parser


def _shape(text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in text.split(",")]
    if len(sizes) != 3 or not all(size.isdecimal() and 0 < int(size) < 2**31 for size in sizes):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape. Give M,N,K, each from 1 to 2^31 - 1, as in 16,4096,4096."
        )
    return tuple(map(int, sizes))
