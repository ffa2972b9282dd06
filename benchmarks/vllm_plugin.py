"""vLLM's speed on one of your quantized checkpoints, with qgemm's plugin and without it.

The two engines run one after the other, each in a process of its own.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SETTLING_STEPS = 32  # by when every request of a batch is past its prompt


def measure(args: argparse.Namespace) -> dict[str, Any]:
    start = time.perf_counter()
    import vllm

    longest = max(args.prefill, args.context + SETTLING_STEPS + args.steps) + 1
    options = {"max_model_len": longest, "max_num_seqs": max(args.batches)}
    options |= {"enable_prefix_caching": False, "skip_tokenizer_init": True}
    llm = vllm.LLM(args.model, **options | args.engine_args)
    startup = time.perf_counter() - start
    vocabulary, dice = llm.llm_engine.model_config.get_vocab_size(), random.Random(0)

    def prompts(count: int, length: int) -> list[dict[str, list[int]]]:
        return [
            {"prompt_token_ids": dice.choices(range(vocabulary), k=length)} for _ in range(count)
        ]

    def generate(batch: list[Any], tokens: int, **more: Any) -> Any:
        fixed = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        sampling = vllm.SamplingParams(max_tokens=tokens, **fixed, **more)
        return llm.generate(batch, sampling, use_tqdm=False)

    def seconds(batch: list[Any], tokens: int) -> float:
        marks = []
        for _ in range(args.repeats + 1):  # the first warms up
            generate(batch, tokens)
            marks.append(time.perf_counter())
        return statistics.median(end - start for start, end in itertools.pairwise(marks))

    rates = {}
    for size in args.batches:
        batch = prompts(size, args.context)
        spent = seconds(batch, SETTLING_STEPS + args.steps) - seconds(batch, SETTLING_STEPS)
        rates[f"decode, batch {size}"] = size * args.steps / spent
    rates[f"prefill of {args.prefill}"] = args.prefill / seconds(prompts(1, args.prefill), 1)

    (output,) = generate(prompts(1, args.context), 1, prompt_logprobs=0)
    steps = zip(output.prompt_logprobs[1:], output.prompt_token_ids[1:], strict=True)
    logprobs = [step[token].logprob for step, token in steps]
    return {"rates": rates, "startup": startup, "logprobs": logprobs}


def run_side(plugin: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, __file__, *sys.argv[1:], "--result", str(result)]
        environment = os.environ | {"QGEMM_VLLM": str(int(plugin))}
        if subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
            sys.exit(f"The engine {'with' if plugin else 'without'} the plugin failed.")
        return json.loads(result.read_text())


def report(stock: dict[str, Any], ours: dict[str, Any]) -> str:
    ratios = {name: rate / stock["rates"][name] for name, rate in ours["rates"].items()}
    lines = [f"{'tokens a second':20}{'stock':>10}{'qgemm':>10}{'ratio':>8}"]
    for name, ratio in ratios.items():
        lines.append(
            f"{name:20}{stock['rates'][name]:10.0f}{ours['rates'][name]:10.0f}{ratio:8.2f}"
        )
    lines.append(f"{'geometric mean':40}{statistics.geometric_mean(ratios.values()):8.2f}")
    lines.append(f"{'start-up, seconds':20}{stock['startup']:10.0f}{ours['startup']:10.0f}")
    pairs = zip(stock["logprobs"], ours["logprobs"], strict=True)
    gap, spread = (
        statistics.fmean(abs(a - b) for a, b in pairs),
        statistics.pstdev(ours["logprobs"]),
    )
    lines.append(f"A prompt's log-probabilities differ by {gap:.3f}, in a spread of {spread:.2f}.")
    return "\n".join(lines)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"it is {text}, and must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a checkpoint's folder, or its name on the hub")
    add("--batches", type=count, nargs="+", default=[1, 16, 128])
    add("--context", type=count, default=512, help="a prompt's tokens, before decoding")
    add("--steps", type=count, default=128, help="timed steps of decoding")
    add("--prefill", type=count, default=4096)
    add("--repeats", type=count, default=3)
    add("--engine-args", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    add("--result", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.result:
        args.result.write_text(json.dumps(measure(args)))
    else:
        print(report(run_side(plugin=False), run_side(plugin=True)))


if __name__ == "__main__":
    main()
