"""Fine-tune a small encoder under each training recipe, and plot the losses.

    python examples/finetune.py --jobs 7

The task is to restore masked words. Every run has the same batches, masks and dropout, so only the
arithmetic differs. Weights are float32, and the rest is bf16 on a GPU and float32 on a CPU.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

from qgemm import training
from qgemm.training import Recipe

RECIPES = {
    "plain": None,
    **{name: Recipe(name) for name in ("mxfp8", "fp8", "fp8_block", "hifloat8", "mxfp4")},
    "mxfp4_rht": Recipe("mxfp4", with_rht=True),
}
MASKED_SHARE, HELD_OUT_SHARE = 0.15, 0.1
HELD_OUT_BATCHES = 16
LEARNING_RATE, WARM_UP_SHARE = 5e-4, 0.1
PROSE_LETTERS = 0.7  # the share of its characters above which a paragraph is prose
SMOOTHING = 10  # steps that each point of a curve averages


class MaskedWords(nn.Module):
    """An encoder, and a new head that scores its states against its own word embeddings."""

    def __init__(self, name: str, mask_id: int) -> None:
        super().__init__()
        self.encoder = training.convert(AutoModel.from_pretrained(name, dtype=torch.float32))
        words, width = self.encoder.get_input_embeddings().weight.shape
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.bias, self.mask_id = nn.Parameter(torch.zeros(words)), mask_id

    def forward(self, ids: Tensor, masked: Tensor) -> Tensor:
        states = self.encoder(ids.scatter(1, masked, self.mask_id)).last_hidden_state
        states = self.head(states.take_along_dim(masked[..., None], 1).flatten(0, 1))
        scores = nn.functional.linear(states, self.encoder.get_input_embeddings().weight, self.bias)
        return nn.functional.cross_entropy(scores, ids.gather(1, masked).flatten())


def python_reference() -> list[str]:
    """The prose of the manual that comes with Python: each paragraph once, without tables."""
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for t in topics.values() for p in t.split("\n\n")
    )
    return [p for p in paragraphs if sum(map(str.isalpha, p)) > PROSE_LETTERS * len(p)]


def batches(words: Tensor, count: int, options: argparse.Namespace) -> list[tuple[Tensor, Tensor]]:
    """Random stretches of `words`, each with the places to mask."""
    generator, shape = torch.Generator().manual_seed(0), (count, options.batch)
    starts = torch.randint(len(words) - options.length, (*shape, 1), generator=generator)
    order = torch.rand(*shape, options.length, generator=generator).argsort()
    ids = words[starts + torch.arange(options.length)].to(options.device)
    masked = order[..., : max(round(MASKED_SHARE * options.length), 1)].to(options.device)
    return list(zip(ids, masked, strict=True))


def finetune(options: argparse.Namespace, name: str) -> None:
    """Write the run's loss at each step, and its loss on text that it has not seen."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    passages = options.text.read_text().split("\n\n") if options.text else python_reference()
    encoded = tokenizer(passages, add_special_tokens=False, verbose=False)["input_ids"]
    words = torch.tensor([word for passage in encoded for word in passage])
    held_out = int(HELD_OUT_SHARE * len(words))
    if held_out <= options.length:
        least = round((options.length + 1) / HELD_OUT_SHARE)
        raise SystemExit(f"The text has {len(words)} tokens. It must have {least} or more.")

    torch.manual_seed(0)
    model = MaskedWords(options.model, tokenizer.mask_token_id).to(options.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def rate(step: int) -> float:
        return min((step + 1) / (WARM_UP_SHARE * options.steps), 1 - step / options.steps)

    def loss_on(batch: tuple[Tensor, Tensor]) -> Tensor:
        halves = torch.autocast(
            options.device.type, enabled=options.device.type != "cpu", dtype=torch.bfloat16
        )
        with halves, training.autocast(RECIPES[name]):
            return model(*batch)

    schedule, losses = torch.optim.lr_scheduler.LambdaLR(optimizer, rate), []
    for batch in batches(words[:-held_out], options.steps, options):
        loss = loss_on(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad():
        model.eval()
        unseen = batches(words[-held_out:], min(HELD_OUT_BATCHES, 1 + options.steps // 10), options)
        final = torch.stack([loss_on(batch) for batch in unseen]).mean().item()
    result = {"losses": torch.stack(losses).tolist(), "held_out": final}
    (options.out / f"{name}.json").write_text(json.dumps(result))


def smoothed(losses: list[float]) -> list[float]:
    windows = (losses[max(end - SMOOTHING, 0) : end] for end in range(1, len(losses) + 1))
    return [sum(window) / len(window) for window in windows]


def report(runs: dict[str, Any]) -> None:
    finals = {name: (smoothed(run["losses"])[-1], run["held_out"]) for name, run in runs.items()}
    print(f"{'recipe':10} {'training':>16} {'held out':>16}")
    for name, pair in finals.items():
        beside = zip(pair, finals.get("plain", pair), strict=True)
        print(f"{name:10}", *(f"{loss:8.4f} {loss / plain - 1:+7.2%}" for loss, plain in beside))


def plot(runs: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel=f"loss, over the last {SMOOTHING} steps")
    for name, run in runs.items():
        style: Any = {"color": "black", "linestyle": "--", "zorder": 3} if name == "plain" else {}
        axes.plot(smoothed(run["losses"]), label=name, linewidth=1.2, **style)
    axes.legend()
    figure.savefig(path, dpi=130)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add, device = parser.add_argument, torch.accelerator.current_accelerator(check_available=True)
    add("--recipes", nargs="*", choices=RECIPES, default=list(RECIPES), help="none only plots")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder")
    add("--text", type=Path, help="a text file (default: Python's language reference)")
    add("--steps", type=int, default=200)
    add("--batch", type=int, default=32, help="sequences in a step")
    add("--length", type=int, default=128, help="tokens in a sequence")
    add("--device", type=torch.device, default=device or torch.device("cpu"))
    add("--jobs", type=int, default=1, help="recipes to run at once, each in its own process")
    add(
        "--out",
        type=Path,
        default=Path("finetune"),
        help="a folder for each run's JSON and the plot",
    )
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length, options.jobs) < 1:
        parser.error("--steps, --batch, --length and --jobs must be 1 or more")
    return options


def main() -> None:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        list((pool.map if options.jobs > 1 else map)(partial(finetune, options), options.recipes))
    paths = {name: options.out / f"{name}.json" for name in options.recipes or RECIPES}
    runs = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    report(runs)
    plot(runs, options.out / "losses.png")


if __name__ == "__main__":
    main()
