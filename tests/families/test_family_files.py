"""Exported files of the newer families, through the commands and in both runners."""

import json
import subprocess

import pytest
import torch
from native.pairs import assert_same, pair
from native.probe import BUILD
from native.swift import assert_swift_agrees
from new_families import FAMILIES, evicting_logits, plain_logits
from references import kl, random_ids

import ane_llama
from ane_llama.coreml.program import read_program
from ane_llama.pte.container import read_contents

ROWS, CACHE, SINKS = 8, 120, 4
SHAPES = {"seq_length": ROWS, "cache_size": CACHE}
SYSTEM = {"role": "system", "content": "the rule is to be short and to the point"}
IDS = random_ids(45)


def user(text):
    return {"role": "user", "content": text}


def run_natively(path, *flags):
    words = [BUILD / "ane-llama-run", "-m", path, "--json", *flags]
    return json.loads(subprocess.check_output(list(map(str, words))))


@pytest.mark.parametrize("name", ["olmo3", "ministral3", "lfm2", "gemma4", "qwen3_5"])
def test_in_fp32_both_runners_decode_as_transformers(probe, family, tmp_path, name):
    made = family(name)
    path = ane_llama.export(made.folder, tmp_path / "m.pte", backend="xnnpack", **SHAPES).path
    model = ane_llama.load(path)
    torch.testing.assert_close(
        model.session.logits(IDS), plain_logits(made.model, IDS), atol=1e-4, rtol=0
    )

    prompt, greedy = "the dog, the dog, the dog ran", {"temperature": 0, "n_steps": 150}
    model.generate(prompt, **greedy)
    result = model.last
    logits = evicting_logits(made.model, result.prompt_token_ids + result.token_ids, CACHE, SINKS)
    assert logits.argmax(1)[len(result.prompt_token_ids) - 1 : -1].tolist() == result.token_ids
    assert result.evicted_tokens and len(result.token_ids) > result.decode_calls + 1
    flags = ("--prompt", prompt, "--n_steps", 150)
    assert run_natively(path, *flags, "--temperature", 0)["token_ids"] == result.token_ids
    assert_swift_agrees(path, prompt, result)

    # Each runner goes on from the other's saved prompt, with every kind of state.
    saved, longer = tmp_path / "saved", ("--prompt", f"{prompt} off", "--n_steps", 9)
    model.reset()
    run_natively(path, *flags, "--prompt_cache", saved)
    model.load_state(saved)
    model.generate(longer[1], temperature=0, n_steps=9)
    model.save_state(saved)
    again = run_natively(path, *longer, "--temperature", 0, "--prompt_cache", saved)
    alone = run_natively(path, *longer, "--temperature", 0)
    assert model.last.token_ids == again["token_ids"] == alone["token_ids"]
    assert model.last.reused_tokens and again["reused_tokens"]

    evicting = ane_llama.load(path, eviction="keydiff")
    evicting.generate(prompt, seed=1, n_steps=150, speculation=False)
    natively = run_natively(path, *flags, "--seed", 1, "--eviction", "keydiff")
    assert natively["token_ids"] == evicting.last.token_ids

    # A question behind the same system prompt reuses it, and gets the answer that it would alone.
    model.reset()
    model.chat([SYSTEM, user("a first question")], temperature=0, n_steps=9)
    answer = model.chat([SYSTEM, user("then another")], temperature=0, n_steps=9)
    assert model.last.reused_tokens > len(model.tokenizer.encode(SYSTEM["content"]))
    model.reset()
    assert model.chat([SYSTEM, user("then another")], temperature=0, n_steps=9) == answer


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("olmo3", {"coreml_quantize": "lut4"}),
        ("gemma3", {"coreml_quantize": "c4w"}),
        ("lfm2", {"coreml_quantize": "lut4"}),
        ("gemma4", {"coreml_quantize": "c4w"}),
        ("qwen3_5", {"coreml_quantize": "c4w"}),
    ],
)
def test_in_4_bits_for_the_neural_engine(cli, probe, family, text, tmp_path, name, options):
    made, weights = family(name), tmp_path / "weights"
    exported = ane_llama.export(
        made.folder,
        tmp_path / "m.pte",
        calibration_tokens=2048,
        weights_dir=weights,
        **SHAPES | options,
    )
    path, recorded = exported.path, exported.signature.quality.kl
    assert kl(plain_logits(made.model, IDS), ane_llama.load(path).session.logits(IDS)) < 0.15

    verified = cli("verify", "-m", path, "-c", made.folder, "--json")
    assert verified.status == 0 and verified.out.count('"skipped"') == 1, verified.out  # the device
    findings = cli("inspect", "-m", path, "--chip", "M4", "--json").json["findings"]
    assert [finding["rule"] for finding in findings] == ["unaligned-axis"]
    ops = [op for piece in read_program(path, "body").pieces for op in piece.ops]
    matrices = {op.name for op in ops if op.is_weight}
    readers = {op.type for op in ops if matrices & {value.name for value in op.operands}}
    assert readers == {"gather", "linear"}
    windows = {"text": text, "reference": made.folder, "window_size": 48, "windows": 2}
    measured = ane_llama.evaluate(path, **windows).kl
    assert recorded / 3 < measured < recorded * 3
    assert ane_llama.evaluate(weights, **windows).kl == pytest.approx(measured, rel=0.05)

    # The two hosts, on the same engine, through a retry and a second turn.
    python, native = pair(probe, path)
    chat, options = [SYSTEM, user("a question")], {"temperature": 0, "n_steps": 4}
    assert_same(python, native, chat, **options, speculation=False)
    retried = assert_same(python, native, chat, **options, speculation=False)
    chat += [{"role": "assistant", "content": "no"}, user("more")]
    later = assert_same(python, native, chat, **options, speculation=False)
    assert later.reused_tokens >= retried.reused_tokens > len(retried.prompt_token_ids) - 2 * ROWS


@pytest.mark.parametrize("name", ["gemma3", "lfm2", "qwen3_5"])
def test_a_sweep_counts_only_the_states_that_grow_with_the_cache(family, text, name):
    sweep = ane_llama.sweep(
        checkpoint=family(name).folder, text=text, cache_size=[16, 32], tokens=96
    )
    small, large = sweep.rows[:2]
    head_dim = FAMILIES[name][1].get("head_dim", 16)
    assert large.cache_bytes - small.cache_bytes == 16 * 2 * (2 * head_dim) * 2
    assert small.perplexity != large.perplexity


def test_pieces_pass_on_shared_k_and_v_and_divide_a_capped_head(
    probe, family, tmp_path, monkeypatch
):
    monkeypatch.setattr("ane_llama.exporting.coreml.PIECE_BYTES", 40_000)
    for module in ("checkpoints.reading", "quantization.packing", "quantization.budget"):
        monkeypatch.setattr(f"ane_llama.{module}.BLOCK_ROWS", 160)
    made = family("gemma4")
    path = ane_llama.export(made.folder, tmp_path / "m.pte", **SHAPES).path
    assert [len(read_program(path, method).pieces) for method in ("body", "head")] == [6, 2]
    assert kl(plain_logits(made.model, IDS), ane_llama.load(path).session.logits(IDS)) < 1e-4
    assert_same(*pair(probe, path), "the dog", temperature=0, n_steps=12, speculation=False)


def test_per_layer_embeddings_in_4_bits_lie_outside_the_program(probe, family, tmp_path):
    made = family("gemma4")
    path = ane_llama.export(
        made.folder, tmp_path / "m.pte", embedding_quantize="4,32", **SHAPES
    ).path
    signature, text_model = read_contents(path).signature, made.model.model
    tokens = torch.arange(signature.vocab_size)[None]
    own = text_model.get_per_layer_inputs(tokens)
    expected = text_model.project_per_layer_inputs(text_model.embed_tokens(tokens), own)[0]
    errors = signature.table.look_up(tokens[0]) - expected
    assert 0.03 < errors.std() / expected.std() < 0.12
    assert_same(*pair(probe, path), "the dog", temperature=0, n_steps=12, speculation=False)

    fuzzed = subprocess.run(
        [BUILD / "probe/fuzz", path, "0", "30", tmp_path / "damaged.pte"], capture_output=True
    )
    assert fuzzed.returncode == 0 and b" 0 allocations" in fuzzed.stdout, fuzzed.stderr
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ane_llama.AneLlamaError, match="damaged"):
        ane_llama.load(path)
