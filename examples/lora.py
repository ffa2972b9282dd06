"""Fine-tune SmolLM2 with LoRA through transformers' Trainer, on 16-bit and on quantized weights.

    python examples/lora.py --formats none fp8 w4a16

The text is Python's own help, which comes with it. Every run has the same batches and starts from
the same adapter. It needs peft and accelerate.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

import qgemm

HELD_OUT = 8  # passages


def passages(model: str, length: int) -> list[dict[str, list[int]]]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer("\n".join(topics.values()), verbose=False).input_ids
    starts = torch.randperm(len(tokens) // length, generator=torch.Generator().manual_seed(0))
    rows = (tokens[start : start + length] for start in (starts * length).tolist())
    return [{"input_ids": row, "labels": row} for row in rows]


def train(format: str, data: list[Any], arguments: argparse.Namespace) -> tuple[float, float]:
    """The held-out loss before and after. The adapter is saved in a folder of the format's name."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model,
        # Most CPUs multiply float32 much faster.
        dtype=torch.bfloat16 if torch.cuda.is_available() else torch.float32,
        quantization_config=None if format == "none" else qgemm.hf.QGemmConfig(format),
    )
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    options = transformers.TrainingArguments(
        str(arguments.out / format),
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch,
        learning_rate=1e-3,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(
        peft.get_peft_model(model, lora),
        options,
        train_dataset=data[HELD_OUT:],
        eval_dataset=data[:HELD_OUT],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model()
    return before, trainer.evaluate()["eval_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", default=["none", "fp8", "w4a16"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="the tokens in a passage")
    parser.add_argument("--out", type=Path, default=Path("build/lora"), help="for the adapters")
    arguments = parser.parse_args()
    data = passages(arguments.model, arguments.length)
    losses = {format: train(format, data, arguments) for format in arguments.formats}
    print(f"{'held-out loss':14}{'before':>8}{'after':>8}")
    for format, (before, after) in losses.items():
        print(f"{format:14}{before:8.3f}{after:8.3f}")


if __name__ == "__main__":
    main()
