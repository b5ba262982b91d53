"""Settings that a file leaves out are found from a trained model's weights, or asked for."""

import json

import pytest
import torch
from tiny_models import save_meta

from ane_llama.checkpoints import open_checkpoint, probing
from ane_llama.checkpoints.probing import resolved
from ane_llama.errors import AneLlamaError


@pytest.fixture
def stories(shared, tmp_path):
    """Saves the model with bare params, and returns the flags that name it."""
    folder = shared / "stories260K"

    def save(half_split=False, **params):
        state = torch.load(folder / "stories260K.pt", weights_only=True)["model"]
        for name, weight in state.items():
            if half_split and name.endswith(("wq.weight", "wk.weight")):
                state[name] = weight.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2)
        torch.save(state, tmp_path / "model.pth")
        stated = {"dim": 64, "n_heads": 8, "n_kv_heads": 4, **params}
        (tmp_path / "params.json").write_text(json.dumps(stated))
        return "-c", tmp_path / "model.pth", "-t", folder / "tok512.model"

    save.golden = (folder / "greedy_200.txt").read_text()
    return save


def opened(flags):
    return open_checkpoint(flags[1], tokenizer=flags[3])


@pytest.mark.parametrize("half_split", [False, True])
def test_either_order_gives_the_golden_story(cli, stories, tmp_path, half_split):
    source, pte = stories(half_split), tmp_path / "m.pte"
    exported = cli("export", *source, "-n", pte, "--dtype", "fp32", "--cache_size", 64)
    assert ('Taking "use_hf_rope": true' in exported.err) == half_split
    assert "omit rope_theta" not in exported.err
    story = ("--prompt", "", "--temperature", 0, "--n_steps", 60)
    for runner in (("-m", pte), (*source, "--use_eager")):
        text = cli("run", *runner, *story).out
        assert len(text) > 100 and stories.golden.startswith(text.removesuffix("\n"))
    assert cli("verify", "-m", pte, *source).status == 0


@pytest.mark.parametrize("half_split", [False, True])
def test_a_stated_order_that_is_wrong_is_refused_unless_forced(
    cli, refused, stories, tmp_path, half_split
):
    source, pte = (
        stories(half_split, use_hf_rope=not half_split, rope_theta=1e4),
        tmp_path / "m.pte",
    )
    fix = f'Set "use_hf_rope": {json.dumps(half_split)}'
    assert fix in refused("export", *source, "-n", pte) and not pte.exists()
    assert fix in refused("run", *source, "--use_eager")
    forced = cli("export", *source, "-n", pte, "--force", "--cache_size", 64)
    assert forced.status == 0 and fix in forced.err
    failed = cli("verify", "-m", pte, *source, "--json").json["stages"][-1]
    assert (failed["name"], failed["status"]) == ("checkpoint", "failed") and fix in failed[
        "detail"
    ]

    source = stories(half_split, use_hf_rope=half_split, rope_theta=1e4)
    assert "another row order" in cli("verify", "-m", pte, *source).out


def test_a_theta_that_clearly_wins_is_taken(stories, monkeypatch):
    """As if the format's default were another than this model's."""
    monkeypatch.setattr(probing, "USUAL_THETAS", (1e2, 1e4, 1e7))
    checkpoint = opened(stories(max_position_embeddings=512))
    assert resolved(checkpoint.with_theta(1e7)).config == checkpoint.config


def test_a_wrong_default_with_no_clear_winner_is_refused(stories, monkeypatch):
    monkeypatch.setattr(probing, "USUAL_THETAS", (1e4, 1.01e4))
    checkpoint = opened(stories(max_position_embeddings=512)).with_theta(1e7)
    with pytest.raises(AneLlamaError, match=r'10000000 is not the model.*Add.*"rope_theta"'):
        resolved(checkpoint)
    assert "rope_theta" in resolved(checkpoint, force=True).fault


def test_an_untrained_model_keeps_the_defaults(tiny, tmp_path):
    checkpoint = open_checkpoint(*save_meta(tiny.model, tmp_path, rope_theta=None))
    found = resolved(checkpoint)
    assert found.interleaved and found.config == checkpoint.config
