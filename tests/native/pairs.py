"""One file in both runners, each with an engine of the same kind."""

import pytest
import torch
from native.probe import EVICTIONS, NativeModel

import ane_llama
from ane_llama.model.matrix import DTYPES

SAME = (
    *("prompt_token_ids", "token_ids", "text", "stop_reason"),
    *("reused_tokens", "evicted_tokens", "prefill_calls"),
)


class CheapEngine:
    """Quick, with many ties among its logits. Each depends on the ids that its row sees."""

    name = "mock"

    def __init__(self, signature):
        self.signature, generator = signature, torch.Generator().manual_seed(0)
        self.table = (torch.randn(16, signature.vocab_size, generator=generator) * 16).round() / 4
        self.table[:, :4] = -99  # no stop token
        self.keys = torch.randn(signature.cache_shape(1), generator=generator)
        self.calls = []

    def run(self, method, inputs):
        self.calls.append(method)
        by_role = {}
        if method == self.signature.interface.step_method:
            self.inputs = [tensor.clone() for tensor in inputs]
            by_role = self.body(inputs)
        by_role |= {
            "logits": iter(self.table[self.choices][None].split(self.signature.logit_parts, 2)),
            "logit_offset": iter([self.choices[:, None] - 12]),
        }
        return [
            next(by_role[spec.role]).to(DTYPES[spec.dtype]).expand(spec.shape)
            for spec in self.signature.interface.methods[method].outputs
        ]

    def body(self, inputs):
        tokens, _, _, mask, _, values, *_ = inputs
        new_values = (tokens % 2).view(-1, 1)
        seen = (mask == 0).float() @ torch.cat([values[0, 0, :, 0], new_values[:, 0]]).float()
        self.choices = tokens[0] % 8 * 2 + seen.long() % 2
        layers = range(len(self.signature.interface.states))
        rows = [x for layer in layers for x in (self.new_keys(inputs, layer), new_values)]
        return {"hidden": iter([torch.zeros(1)]), "state_rows": iter(rows)}

    def new_keys(self, inputs, layer):
        return (inputs[0] % 2).view(-1, 1) + self.keys


def pair(probe, path, engine=None, **options):
    python = ane_llama.load(path, engine="emulator", **options)
    if engine is None:
        return python, NativeModel(probe, path, python.session.engine)
    python.session.meter.engine = engine(python.signature)
    return python, NativeModel(probe, path, engine(python.signature))


def assert_same(python, native, prompt, eviction="sinks", same_bytes=True, **options):
    """`eviction` is the one that Python's model was loaded with."""
    (python.chat if isinstance(prompt, list) else python.generate)(prompt, **options)
    result = native.generate(prompt, eviction=EVICTIONS[eviction], **options)
    for key in SAME:
        assert getattr(result, key) == getattr(python.last, key), (key, options)
    assert result.streamed == result.text
    has_same_calls = result.decode_calls == python.last.decode_calls
    if same_bytes and has_same_calls and not python.signature.flexible:
        assert result.bytes_read == python.last.bytes_read
    # Ties among draft tokens may fall otherwise.
    assert result.decode_calls == pytest.approx(python.last.decode_calls, rel=0.1, abs=2)
    return result
