"""The model's own log probabilities, before any penalty, temperature or grammar."""

from typing import Any

import torch
from torch import Tensor

from ane_llama.tokenizers import Tokenizer


def token_logprobs(
    tokenizer: Tokenizer, logits: Tensor, token: int, alternatives: int
) -> dict[str, Any]:
    """In OpenAI's form, with each token's id."""
    logprobs = torch.log_softmax(logits[: tokenizer.vocab_size].double(), 0)

    def described(id_: int) -> dict[str, Any]:
        data = tokenizer.token_bytes(id_)
        text = tokenizer.special_names.get(id_) or data.decode(errors="replace")
        return {"id": id_, "token": text, "logprob": logprobs[id_].item(), "bytes": list(data)}

    likeliest = logprobs.topk(min(alternatives, len(logprobs))).indices.tolist()
    return described(token) | {"top_logprobs": list(map(described, likeliest))}
