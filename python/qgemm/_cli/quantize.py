"""`qgemm quantize`: converts a checkpoint without loading the model."""

import argparse

import torch

from qgemm._cli.console import CommandError, first_line
from qgemm._integrations.transformers import convert


def run(arguments: argparse.Namespace) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, out, format = arguments.model, arguments.out, arguments.format
    try:
        done, total = convert(model, out, format, arguments.skip, device)
    except ValueError as error:
        raise CommandError(first_line(error)) from error
    size = sum(file.stat().st_size for file in out.expanduser().glob("model*.safetensors"))
    print(
        f"Quantized {done / total:.0%} of the bytes of {model} to {format}. "
        f"{out} has {size / 1e6:,.0f} MB in place of {total / 1e6:,.0f}."
    )
