"""Slow, plain statements of what the product must compute."""

import json

import torch

from ane_llama.checkpoints import read_weights
from ane_llama.model.weights import Weights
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


def hf_step(model, tokens, start, past):
    """Tokens from `start`, after each layer's K and V. Gives logits, and the longer K/V."""
    import transformers

    cache = transformers.DynamicCache()
    for index, (k, v) in enumerate(past):
        cache.update(k, v, index)
    positions = torch.arange(start, start + len(tokens))[None]
    logits = model(
        torch.tensor([tokens]), position_ids=positions, past_key_values=cache, use_cache=True
    ).logits
    return logits[0], [(layer.keys, layer.values) for layer in cache.layers]


def moved_sinks_logits(model, ids, cache_size, n_sinks, stride):
    """A token at a time in transformers, with the sinks' keys made afresh where they moved to."""
    logits, past = hf_step(model, ids[:cache_size], 0, [])
    for position in range(cache_size, len(ids)):
        sinks = hf_step(model, ids[:n_sinks], (position - cache_size) // stride * stride, [])[1]
        past = [
            [
                torch.cat([sink, kept[:, :, n_sinks - cache_size :]], 2)
                for sink, kept in zip(*layer, strict=True)
            ]
            for layer in zip(sinks, past, strict=True)
        ]
        last, past = hf_step(model, ids[position : position + 1], position, past)
        logits = torch.cat([logits, last])
    return logits


def random_ids(count, seed=0, vocab_size=320):
    return torch.randint(
        4, vocab_size, (count,), generator=torch.Generator().manual_seed(seed)
    ).tolist()


def kl(reference, logits):
    return torch.nn.functional.kl_div(
        logits.log_softmax(-1), reference.log_softmax(-1), reduction="batchmean", log_target=True
    ).item()


def bare_signature(seq_length, cache_size, trained_length=None, vocab_size=50, frequencies=(0.0,)):
    """Of a file of format 1, whose one method is `forward`, with one layer and one head."""
    config = {
        "dim": 2,
        "hidden_dim": 2,
        "n_layers": 1,
        "n_heads": 1,
        "n_kv_heads": 1,
        "head_dim": 2 * len(frequencies),
        "vocab_size": vocab_size,
        "norm_eps": 1e-5,
        "rope": {"frequencies": frequencies, "amplitude": 1.0},
        "trained_length": trained_length,
    }
    stored = {
        "format_version": 1,
        "config": config,
        "seq_length": seq_length,
        "cache_size": cache_size,
        "max_seq_length": seq_length + cache_size,
        "dtype": "fp32",
        "backend": "eager",
        "logit_parts": [vocab_size],
        "quantization": {},
    }
    return Signature.from_json(json.dumps(stored))


def eager_session(source, seq_length, cache_size, n_sinks=None, eviction=None):
    """The static network on a checkpoint or on weights, with no tokenizer."""
    weights = source if isinstance(source, Weights) else read_weights(source)
    signature = Signature.of(
        weights.config,
        seq_length,
        cache_size,
        max_seq_length=seq_length + cache_size,
        dtype="fp32",
        backend="eager",
    )
    return Session(EagerEngine(weights, signature), n_sinks, eviction=eviction)


def first_turn(template, system, user):
    messages = [] if system is None else [{"role": "system", "content": system}]
    return template.encode([*messages, {"role": "user", "content": user}])
