"""The C++ runner's search for a row's best ids, against a sort."""

import ctypes as c
from dataclasses import replace

import pytest
import torch

from ane_llama.model.interface import HEAD, TensorSpec
from ane_llama.model.matrix import DTYPES
from ane_llama.pte.container import read_contents


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("widths", [(9,), (64, 200), (1000, 37, 2051)])
def test_the_best_ids_with_ties_and_of_any_sign(probe, fp32_pte, widths, dtype):
    stored = read_contents(fp32_pte).signature
    rows, methods = stored.seq_length, stored.interface.methods
    specs = (TensorSpec(f"logits_{n}", (1, rows, n), dtype, "logits") for n in widths)
    head = replace(methods[HEAD], outputs=tuple(specs))
    interface = replace(stored.interface, methods=methods | {HEAD: head})
    signature = replace(stored, interface=interface, vocab_size=sum(widths), stop_ids=())

    noise = torch.randn(rows, sum(widths), generator=torch.Generator().manual_seed(0))
    logits = ((3 * noise).round() + 0.5 - 4 * torch.arange(rows)[:, None]).to(DTYPES[dtype])
    parts = [part.contiguous() for part in logits.split(widths, 1)]
    outputs = (c.c_void_p * len(parts))(*(part.data_ptr() for part in parts))
    for row, expected in enumerate(logits.argsort(descending=True, stable=True)[:, :8].tolist()):
        assert probe("top_ids", signature.to_json().encode(), outputs, row) == [expected]
