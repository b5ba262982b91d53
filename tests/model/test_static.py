import random

import pytest
import torch
from references import eager_session, hf_logits, random_ids
from tiny_models import hf_model

from ane_llama.checkpoints import open_checkpoint
from ane_llama.config import MAX_AXIS
from ane_llama.model.builder import Builder
from ane_llama.model.matrix import Matrix
from ane_llama.model.norm import Norm


@pytest.mark.parametrize("size", [0, 1e-3, 0.03, 1, 300, 30000])
@pytest.mark.parametrize("shape", ["even", "spread", "one outlier"])
def test_the_norm_is_accurate_in_fp16(size, shape):
    x = torch.rand(4, 576, generator=torch.Generator().manual_seed(0)) * 2 - 1
    x = {
        "even": x.sign(),
        "spread": x,
        "one outlier": torch.cat([-torch.ones(4, 1), x[:, 1:] / 300], 1),
    }[shape]
    x = (x * size).half()
    ours = Norm(x.shape, 1e-5, None, torch.float16)(x).double() * 576**0.5
    torch.testing.assert_close(
        ours, torch.nn.functional.rms_norm(x.double(), (576,), eps=1e-5), rtol=3e-3, atol=1e-5
    )


@pytest.mark.parametrize(
    ("size", "parts"), [(5632, 6), (1000, 1), (1025, 2), (14336, 8), (151936, 10), (7, 1)]
)
def test_splits_may_be_uneven_and_respect_the_axis_limit(size, parts):
    weight, bias, x = torch.randn(size, 4), torch.randn(size), torch.randn(1, 3, 4)
    split = Builder(None, 3, 0, "fp32").split_linear(Matrix(weight, bias))
    assert len(split.parts) == parts
    assert all(0 < len(part.bias) <= MAX_AXIS for part in split.parts)
    torch.testing.assert_close(split(x), x @ weight.T + bias)


@pytest.mark.parametrize(
    ("seq_length", "cache_size", "n_sinks"),
    [(8, 16, 4), (8, 16, 0), (16, 5, 1), (4, 1, 0), (1, 7, 2), (5, 20, 19)],
)
def test_logits_equal_transformers_after_several_wraps_for_any_chunking(
    tiny, seq_length, cache_size, n_sinks
):
    ids, rng = random_ids(80), random.Random(0)
    expected = hf_logits(tiny.model, ids, cache_size, n_sinks)
    session = eager_session(open_checkpoint(tiny.folder), seq_length, cache_size, n_sinks)
    for cuts in ([], range(cache_size, 80, cache_size), sorted(rng.sample(range(1, 80), 25))):
        session.manager.reset()
        pieces = [ids[start:end] for start, end in zip([0, *cuts], [*cuts, 80], strict=True)]
        torch.testing.assert_close(
            torch.cat([session.logits(p) for p in pieces]), expected, atol=1e-4, rtol=0
        )


def test_logits_ignore_what_the_padding_holds(tiny):
    session = eager_session(open_checkpoint(tiny.folder), 8, 16)
    session.logits(random_ids(5))
    inputs = session.manager.prepare([7, 8, 9])
    before = session.engine.run("body", inputs)[0]
    inputs[0][0, 3:] = torch.tensor(random_ids(5, seed=1))
    for cache in inputs[4:]:
        cache[:, :, 5:] = 9
    after = session.engine.run("body", inputs)[0]
    assert torch.equal(before[0, :3], after[0, :3])
    assert not torch.equal(before[0, 3:], after[0, 3:])


def test_moved_sinks_equal_a_window_placed_right_behind_them(tmp_path):
    """With one layer a key depends on its own token alone, so transformers has the exact answer."""
    model, ids = (
        hf_model(tmp_path, num_hidden_layers=1, max_position_embeddings=48),
        random_ids(2200),
    )
    logits = []
    for seq_length in (7, 64):
        session = eager_session(open_checkpoint(tmp_path), seq_length, 12, n_sinks=3)
        logits.append(session.logits(ids))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    shift = (2199 - 12) // 36 * 36
    positions = [0, 1, 2, *range(2190 - shift, 2200 - shift)]
    expected = model(
        torch.tensor([ids[:3] + ids[-10:]]),
        position_ids=torch.tensor([positions]),
        attention_mask=torch.ones(1, 13),
    )
    torch.testing.assert_close(logits[0][-1], expected.logits[0, -1], atol=1e-4, rtol=0)
