"""A whole language model's tokens a second in decode and prefill, in bf16 and in qgemm's formats.

The model is transformers' own, with random weights. On a GPU each pass is replayed as a CUDA graph.
"""

import argparse
import gc
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

import qgemm
from qgemm._cli import timing
from qgemm._cli.devices import best_device, device_name
from qgemm._core.formats import SCHEMES

GENERATED = 16  # tokens
# Any other model's config is read from the hub or from a folder.
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}


def attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Attention without a mask, as a server runs it. A new token ends a cache of a fixed length.

    Under a capture transformers' own builds a mask, which rules out the flash kernels.
    """
    decoding = query.shape[2] == 1
    if decoding:
        if module.history is None:
            module.history = [
                new.new_empty(*new.shape[:2], options["context"], new.shape[3]).normal_()
                for new in (key, value)
            ]
        keys, values = module.history
        keys[:, :, -1:], values[:, :, -1:] = key, value
        key, value = keys, values
    out = functional.scaled_dot_product_attention(
        query, key, value, is_causal=not decoding, scale=options.get("scaling"), enable_gqa=True
    )
    return out.transpose(1, 2), None


def build(config: Any, format: str, device: torch.device, fuse: bool = True) -> Any:
    transformers.AttentionInterface.register("unmasked", attention)
    torch.manual_seed(0)
    with device:
        loader: Any = transformers.AutoModelForCausalLM
        model = loader.from_config(config, dtype=torch.bfloat16, attn_implementation="unmasked")
    model.eval()
    return model if format == "bf16" else qgemm.nn.quantize_model(model, format, fuse=fuse)


@torch.no_grad()
def tokens_a_second(model: Any, batch: int, length: int, context: int, compiled: bool) -> float:
    """Of a pass over `length` tokens in each sequence, which ends with the next token's choice."""
    tokens = torch.randint(model.config.vocab_size, (batch, length), device=model.device)
    positions = torch.arange(length, device=model.device)[None] + (context - 1) * (length == 1)
    options = {"position_ids": positions, "use_cache": False, "logits_to_keep": 1}

    def step(_: int) -> Tensor:
        return model(tokens, **options, context=context).logits.argmax(-1)

    for module in model.modules():
        module.history = None
    torch.compiler.reset()
    with torch.compiler.set_stance("force_eager"):
        step(0)  # it makes the caches
    if compiled:
        for layer in model.base_model.layers:
            layer.compile(dynamic=False)
    return 1e6 * tokens.numel() / timing.time_runs({"step": step}, model.device, launches=1)["step"]


def generated_a_second(model: Any) -> float:
    """By transformers' own `generate` and attention, uncompiled, where the host sets the pace."""
    prompt = torch.randint(model.config.vocab_size, (1, 16), device=model.device)
    options = {"min_new_tokens": GENERATED, "max_new_tokens": GENERATED, "pad_token_id": 0}
    model.set_attn_implementation("sdpa")
    times = []
    with torch.compiler.set_stance("force_eager"):
        for _ in range(3):
            start = time.perf_counter()
            model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()
            times.append(time.perf_counter() - start)
    return GENERATED / min(times)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help=f"{', '.join(SHAPES)}, a name on the hub, or a folder")
    parser.add_argument("--formats", nargs="+", choices=SCHEMES, default=["fp8"])
    parser.add_argument("--layers", type=int, help="by default, all of the model's")
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 32], help="of decode")
    parser.add_argument("--context", type=int, default=512, help="the tokens that decode reads")
    parser.add_argument("--prompts", nargs="*", type=int, default=[4096], help="prefill's lengths")
    parser.add_argument("--compile", action="store_true", help="fuse each layer's small ops")
    parser.add_argument("--unfused", action="store_true", help="quantize without fuse=True")
    parser.add_argument("--generate", action="store_true", help="time eager generate too")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures")
    arguments = parser.parse_args()
    counts = [*arguments.batches, arguments.context, *(n - 1 for n in arguments.prompts)]
    if min(counts) < 1 or (arguments.layers is not None and arguments.layers < 1):
        parser.error("--layers, --batches and --context must be at least 1, and --prompts 2")
    return arguments


def main() -> None:
    arguments, device = parse(), best_device()
    changes = {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    if arguments.model in SHAPES:
        config = transformers.AutoConfig.for_model(**SHAPES[arguments.model] | changes)
    else:
        config = transformers.AutoConfig.from_pretrained(arguments.model, **changes)
    passes = {f"decode {batch}": (batch, 1) for batch in arguments.batches}
    passes |= {f"prefill {length}": (1, length) for length in arguments.prompts}

    print(f"{arguments.model}, {config.num_hidden_layers} layers, on {device_name(device)}")
    columns = [*passes, "generate"] if arguments.generate else passes
    print(f"{'tokens/s':11}" + "".join(f"{name:>20}" for name in columns), flush=True)
    results: dict[str, dict[str, float]] = {}
    for format in dict.fromkeys(["bf16", *arguments.formats]):
        model = build(config, format, device, not arguments.unfused)
        results[format] = rates = {
            name: tokens_a_second(model, *shape, arguments.context, arguments.compile)
            for name, shape in passes.items()
        }
        if arguments.generate:
            rates["generate"] = generated_a_second(model)
        cells = (
            f"{rate:13.1f} {rate / results['bf16'][name]:5.2f}x" for name, rate in rates.items()
        )
        print(f"{format:11}{''.join(cells)}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")
        del model  # two large ones do not fit
        torch.compiler.reset()
        gc.collect()


if __name__ == "__main__":
    main()
