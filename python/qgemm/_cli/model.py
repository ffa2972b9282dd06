"""Loads the model that `qgemm compare` studies, and measures how far two of its outputs agree."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

import qgemm
from qgemm._cli.arguments import DEFAULT_FORMAT
from qgemm._cli.console import CommandError, first_line
from qgemm._cli.eval_text import EVAL_TEXT

MOST_TOKENS = 64  # of each passage
QUANTIZED = (qgemm.nn.Linear, qgemm.nn.Experts)


@dataclass
class TextModel:
    """A 16-bit model on the CPU, and a batch of text for it."""

    model: nn.Module
    tokens: Tensor  # [passages, length], with no padding
    dtype: torch.dtype
    is_causal: bool
    quantized: nn.Module | None = None  # a quantized checkpoint, whose values `model` then has

    def formats(self, asked: list[str] | None) -> list[str]:
        """The formats to compare. A quantized checkpoint has only its own, as one column."""
        if self.quantized is None:
            return list(dict.fromkeys(asked or [DEFAULT_FORMAT]))
        layers = (layer for layer in self.quantized.modules() if isinstance(layer, QUANTIZED))
        own = list(dict.fromkeys(layer.format for layer in layers))
        name = "+".join(own) or "as saved"
        if not set(asked or ()) <= set(own):
            raise CommandError(f"the model is quantized already ({name}): leave out --format")
        return [name]

    def variant(self, format: str | None, device: torch.device | str) -> nn.Module:
        """A copy of the model on `device`, quantized to `format` unless that is None."""
        if format is not None and self.quantized is not None:
            return copy.deepcopy(self.quantized).to(device)
        model = copy.deepcopy(self.model).to(device)
        return model if format is None else qgemm.nn.quantize_model(model, format)

    @torch.no_grad()
    def forward(self, model: nn.Module, tokens: Tensor) -> Tensor:
        """A language model's logits, or an encoder's last hidden states."""
        if self.is_causal:
            return model(input_ids=tokens, use_cache=False).logits
        return model(input_ids=tokens).last_hidden_state

    def agreement(self, output: Tensor, baseline: Tensor) -> dict[str, float]:
        """How near `output` is to the 16-bit model's. Both are from `forward`, on the CPU."""
        if self.is_causal:
            return _language_agreement(output.float(), baseline.float(), self.tokens)
        return _embedding_agreement(output.float(), baseline.float())


def load(name: str) -> TextModel:
    """Load a text model from the hub, or from the folder `name`."""
    try:
        config = _config(name)
        tokens = _tokens(name, config)
        dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
        is_causal = _is_causal(config)
        if not getattr(config, "quantization_config", None):
            return TextModel(_model(name, dtype, is_causal), tokens, dtype, is_causal)
        quantized, values = (
            _text_part(
                qgemm.hf.from_pretrained(name, device="cpu", skip=skip, dtype=dtype), is_causal
            )
            for skip in ([], ["*"])
        )
        return TextModel(values, tokens, dtype, is_causal, quantized)
    # A bad checkpoint raises anything from KeyError to safetensors' and tokenizers' own errors.
    except Exception as error:
        raise CommandError(f"cannot load {name}: {first_line(error)}") from error


def _config(name: str) -> Any:
    path = Path(name)
    is_local = path.exists() or path.is_absolute() or name.startswith(".")
    if is_local and not (path / "config.json").is_file():
        raise ValueError("it is not a folder with a config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        if is_local:
            raise
        raise ValueError(f"it is not a folder, and the hub did not give it. {error}") from error
    return config


def _tokens(name: str, config: Any) -> Tensor:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without its files, transformers makes up a tokenizer that has only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("it has no tokenizer")
    # Passages of one length need no padding token and no mask.
    lengths = map(len, tokenizer(list(EVAL_TEXT)).input_ids)
    positions = getattr(config, "max_position_embeddings", None) or MOST_TOKENS
    length = min(MOST_TOKENS, *lengths, positions if positions > 0 else MOST_TOKENS)
    return torch.tensor(tokenizer(list(EVAL_TEXT), truncation=True, max_length=length).input_ids)


def _is_causal(config: Any) -> bool:
    # BERT has a causal class too, so the checkpoint's own class decides, not its model type.
    causal_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return causal_class in (config.architectures or ())


def _model(name: str, dtype: torch.dtype, is_causal: bool) -> nn.Module:
    loader: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    model, report = loader.from_pretrained(
        name, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    # Many encoders are saved without their pooler, which the hidden states do not pass through.
    missing = sorted(key for key in report["missing_keys"] if "pooler" not in key)
    if missing:
        raise ValueError(f"it lacks {len(missing)} of its tensors, among them {missing[0]}")
    for layer in model.modules():
        if isinstance(layer, Conv1D):
            # The same values in nn.Linear's layout, where a CPU's bf16 GEMM is far faster.
            layer.weight.data = layer.weight.data.t().contiguous().t()
    return _text_part(model, is_causal)


def _text_part(model: Any, is_causal: bool) -> nn.Module:
    """All of a language model, and of any other the part that gives the hidden states."""
    if model.config.is_encoder_decoder:
        return model.get_encoder()
    return model if is_causal else model.base_model


def _language_agreement(logits: Tensor, baseline: Tensor, tokens: Tensor) -> dict[str, float]:
    log_q, log_p = logits.log_softmax(-1), baseline.log_softmax(-1)
    next_token = log_q[:, :-1].gather(-1, tokens[:, 1:, None])
    return {
        "same top token": (logits.argmax(-1) == baseline.argmax(-1)).float().mean().item(),
        "KL divergence": (log_p.exp() * (log_p - log_q)).sum(-1).mean().item(),
        "perplexity": next_token.mean().neg().exp().item(),
    }


def _embedding_agreement(states: Tensor, baseline: Tensor) -> dict[str, float]:
    """A passage's embedding is the mean of its tokens' states, as in sentence-transformers."""
    cosines = functional.cosine_similarity(states.mean(1), baseline.mean(1), dim=-1)
    return {"mean cosine": cosines.mean().item(), "least cosine": cosines.min().item()}
