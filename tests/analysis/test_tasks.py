"""`eval --tasks` against the harness's own Hugging Face model, on local task files."""

import json

import pytest

from ane_llama.tokenizers.text import PASSAGE

SENTENCES = PASSAGE.split(". ")[:6]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "last": {
        "output_type": "loglikelihood",
        "doc_to_target": "{{choices[0]}}",
        "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "long",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "long",
        "generation_kwargs": {"until": ["e", "."], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
}


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    with (tmp_path / "data.jsonl").open("w") as file:
        for i, sentence in enumerate(SENTENCES):
            row = {"text": sentence[:30], "choices": [" the", " tin can", " a"], "label": i % 3}
            print(json.dumps(row | {"long": (sentence + ". ") * (1 if i else 12)}), file=file)
    data = {
        "data_files": {"test": str(tmp_path / "data.jsonl")},
        "cache_dir": str(tmp_path / "cache"),
    }
    for name, task in TASKS.items():
        common = {
            "task": f"own_{name}",
            "dataset_path": "json",
            "dataset_kwargs": data,
            "test_split": "test",
        }
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | {"doc_to_text": "text"} | task))
    return tmp_path


@pytest.fixture(autouse=True)
def only_local_tasks(monkeypatch):
    """Indexing the harness's thousands of own tasks takes seconds."""
    from functools import partial

    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(
        "ane_llama.analysis.tasks.TaskManager", partial(TaskManager, include_defaults=False)
    )


def test_scores_equal_those_of_the_harnesss_hugging_face_model(cli, tiny, fp32_pte, tasks):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=tasks, include_defaults=False)
    peer = HFLM(str(tiny.folder), dtype="float32", device="cpu")
    expected = simple_evaluate(
        peer, tasks=[f"own_{name}" for name in TASKS], task_manager=manager, bootstrap_iters=0
    )

    def check(result, names):
        assert result.json["tasks"].keys() == names, result.err
        for name in names:
            scores = {
                key: x
                for key, x in expected["results"][name].items()
                if "," in key and "stderr" not in key
            }
            assert scores and {
                key: result.json["tasks"][name][key] for key in scores
            } == pytest.approx(scores, rel=1e-4)

    check(
        cli("eval", "-c", tiny.folder, "--tasks", "own_*", "--include_path", tasks, "--json"),
        {*expected["results"]},
    )
    short = {"own_choice", "own_written"}  # these fit the file's cache
    check(cli("eval", "-m", fp32_pte, "--tasks", *short, "--include_path", tasks, "--json"), short)
    shown = cli(
        "eval", "-m", fp32_pte, "--tasks", "own_rolling", "--include_path", tasks, "--limit", 1
    )
    assert shown.out.startswith("own_rolling: bits_per_byte ") and "cache" in shown.err


def test_refusals(refused, fp32_pte, tasks, text):
    assert 'no task "nothing"' in refused(
        "eval", "-m", fp32_pte, "--tasks", "nothing", "--include_path", tasks
    )
    assert "not a folder" in refused(
        "eval", "-m", fp32_pte, "--tasks", "own_last", "--include_path", tasks / "x"
    )
    assert "without --tasks" in refused("eval", "-m", fp32_pte, "--text", text, "--limit", 3)
    (tasks / "data.jsonl").unlink()
    assert "data set" in refused(
        "eval", "-m", fp32_pte, "--tasks", "own_last", "--include_path", tasks
    )
