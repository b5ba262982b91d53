"""Slow, plain statements of what the product must compute."""

import torch

from ane_llama.config import ModelConfig, Rope
from ane_llama.model.weights import Weights, read_weights
from ane_llama.pte.signature import Signature
from ane_llama.runtime.engines import EagerEngine
from ane_llama.runtime.session import Session


def visible(position, cache_size, n_sinks):
    """The positions that a token sees: the sinks, the rest of the cache before it, and itself."""
    earlier = list(range(position))
    return earlier[:n_sinks] + earlier[n_sinks:][-(cache_size - n_sinks) :] + [position]


def hf_logits(model, ids, cache_size=None, n_sinks=0):
    mask = torch.full((len(ids), len(ids)), -torch.inf)
    for position in range(len(ids)):
        mask[position, visible(position, cache_size or len(ids), n_sinks)] = 0
    with torch.no_grad():
        return model(torch.tensor([ids]), attention_mask=mask[None, None]).logits[0]


def random_ids(count, seed=0, vocab_size=320):
    return torch.randint(4, vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def kl(reference, logits):
    return torch.nn.functional.kl_div(
        logits.log_softmax(-1), reference.log_softmax(-1), reduction="batchmean", log_target=True
    ).item()


def bare_signature(seq_length, cache_size, trained_length=None, vocab_size=50, frequencies=(0.0,)):
    config = ModelConfig(2, 2, 1, 1, 1, 2 * len(frequencies), vocab_size, 1e-5, Rope(frequencies), trained_length)
    return Signature(config, seq_length, cache_size, seq_length + cache_size, "fp32", "eager", (vocab_size,))


def eager_session(source, seq_length, cache_size, n_sinks=None):
    """The static network on a checkpoint or on weights, with no tokenizer."""
    weights = source if isinstance(source, Weights) else read_weights(source)
    signature = Signature(weights.config, seq_length, cache_size, seq_length + cache_size, "fp32", "eager")
    return Session(EagerEngine(weights, signature), n_sinks)
