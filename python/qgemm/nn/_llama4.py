"""Llama 4's MoE block around quantized experts. Importing this imports transformers."""

from typing import Any

from torch import Tensor
from transformers.models.llama4 import modeling_llama4

from qgemm.nn._experts import Experts


class Llama4TextMoe(modeling_llama4.Llama4TextMoe):
    """Gives the experts each token once, where transformers makes a copy for every expert."""

    experts: Any

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(self.experts, Experts):
            return super().forward(hidden_states)
        tokens = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(tokens)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(tokens) + self.experts(tokens, ids, weights), logits
