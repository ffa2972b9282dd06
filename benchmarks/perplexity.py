"""A language model's perplexity on a text file, in float32 and in each of qgemm's formats."""

import argparse
import copy
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm import tqdm

import qgemm
from qgemm._cli.arguments import DEFAULT_MODEL
from qgemm._cli.devices import best_device
from qgemm._core.formats import SCHEMES


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    """Each row of `windows` is read on its own, and all its tokens but the first are scored."""
    rows = tqdm(windows.split(1), unit="window", leave=False, disable=None)
    losses = [model(row, labels=row, use_cache=False).loss.item() for row in rows]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file, read from its start")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--formats", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512, help="the tokens in a window")
    arguments = parser.parse_args()
    if arguments.windows < 1 or arguments.length < 2:
        parser.error("--windows must be at least 1, and --length at least 2")

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text("utf-8"), verbose=False).input_ids
    count = arguments.windows * arguments.length
    if len(tokens) < count:
        parser.error(f"{arguments.text} has {len(tokens)} tokens, and the windows need {count}")
    windows = torch.tensor(tokens[:count], device=best_device()).view(arguments.windows, -1)

    loader: Any = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(arguments.model, dtype=torch.float32).to(windows.device)
    baseline = perplexity(model, windows)
    print(f"{'float32':11} {baseline:8.2f}", flush=True)
    for format in arguments.formats:
        figure = perplexity(qgemm.nn.quantize_model(copy.deepcopy(model), format), windows)
        print(f"{format:11} {figure:8.2f} {figure / baseline - 1:+7.1%}", flush=True)


if __name__ == "__main__":
    main()
