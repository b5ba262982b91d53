"""The prompts of whole tasks. All but open chat's come from Spec-Bench's question.jsonl.

Each task has prompts to report on, and others to tune on.
"""

import json
import random
from collections import defaultdict
from pathlib import Path

# A user's turns. Only the last reply counts; the runner writes the earlier ones first.
Turns = list[str]

ANSWER_TOKENS = 128
OPEN_CHAT, REWRITING = "Open chat", "Rewriting"
# An answer loops if under this share of its runs of 8 tokens are distinct.
RUN_LENGTH = 8
LEAST_DISTINCT = 0.85

_PASSAGE_WORDS = 450  # so that a prompt and its answer fit the default cache
_DRAFT_WORDS = 90
_WORDS_PER_FAULT = 15
_FILLERS = ("um,", "uh,", "you know,")
_THIRD_TURN = "Sum up both of your answers in a short list."


def own_prompts(tuning: bool) -> list[Turns]:
    path = Path(__file__).with_name("tuning_prompts.txt" if tuning else "prompts.txt")
    return [[line] for line in path.read_text().splitlines()]


def loops(ids: list[int]) -> bool:
    """An answer that repeats itself is easy to draft, and would flatter a figure."""
    runs = [tuple(ids[i : i + RUN_LENGTH]) for i in range(len(ids) - RUN_LENGTH + 1)]
    return len(set(runs)) < LEAST_DISTINCT * len(runs)


def _first_sentences(text: str, words: int) -> str:
    start = " ".join(text.split()[:words])
    return start[: start.rfind(". ") + 1] or start


def _rewriting(article: str, is_dictated: bool) -> str:
    """The article's start, with filler words or with swapped letters."""
    rng, words = random.Random(article), _first_sentences(article, _DRAFT_WORDS).split()
    long_words = [place for place, word in enumerate(words) if len(word) > 4]
    for place in rng.sample(long_words, len(words) // _WORDS_PER_FAULT):
        word = words[place]
        misspelled = word[0] + word[2] + word[1] + word[3:]
        words[place] = f"{rng.choice(_FILLERS)} {word}" if is_dictated else misspelled
    fault = "Remove the filler words from" if is_dictated else "Correct the spelling of"
    return f"{fault} this text, and change nothing else.\n\n{' '.join(words)}"


def _question_on_passage(prompt: str) -> str:
    passage, question = prompt.rsplit("\n", 1)
    return f"{_first_sentences(passage, _PASSAGE_WORDS)}\n\nAnswer from the text: {question}"


def _by_category(questions: Path) -> dict[str, list[Turns]]:
    by_category: dict[str, list[Turns]] = defaultdict(list)
    for line in questions.read_text().splitlines():
        question = json.loads(line)
        by_category[question["category"]].append(question["turns"])
    return by_category


def more_chat(questions: Path) -> list[Turns]:
    """For tuning. No task takes these categories."""
    by_category = _by_category(questions)
    return by_category["writing"] + by_category["roleplay"] + by_category["qa"][:30]


def tasks(questions: Path, tuning: bool = False) -> dict[str, list[Turns]]:
    by_category = _by_category(questions)

    def own_half(*categories: str) -> list[Turns]:
        return [turns for name in categories for turns in by_category[name][tuning::2]]

    articles = [text.removeprefix("Summarize: ") for (text,) in own_half("summarization")]
    to_rewrite, to_summarize = articles[: len(articles) // 2], articles[len(articles) // 2 :]
    extractions = [turns[:1] for turns in by_category["extraction"]]
    return {
        OPEN_CHAT: own_prompts(tuning),
        "Code": [turns[:1] for turns in own_half("coding")],
        REWRITING: [[_rewriting(text, number % 2 == 0)] for number, text in enumerate(to_rewrite)],
        "Summarizing": [
            [f"Summarize: {_first_sentences(text, _PASSAGE_WORDS)}"] for text in to_summarize
        ],
        "Questions on a passage": [[_question_on_passage(text)] for (text,) in own_half("rag")],
        "JSON extraction": [turns for turns in extractions if ("JSON" in turns[0]) != tuning],
        "Third turn": [[*turns, _THIRD_TURN] for turns in own_half("stem", "humanities")],
    }
