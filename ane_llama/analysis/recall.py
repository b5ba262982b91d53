"""What a cache loses that perplexity hides: facts planted in a text, and asked for at its end."""

from collections.abc import Sequence
from dataclasses import dataclass

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.session import Session
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.ids import shared_length

# No answer can be guessed, and no two cues are alike: telling similar facts apart would test the
# model, not the cache.
FACTS = (
    ("Mira Voss keeps a parrot named", "Zibbet"),
    ("The password of the north gate is", "tulip42"),
    ("Captain Orlo buried his gold on the island of", "Kethra"),
    ("The night train leaves from platform", "739"),
    ("Doctor Yun's favourite dish is pickled", "walnuts"),
    ("The stolen painting is hidden behind the", "harmonium"),
    ("Our new submarine was christened", "Marigold"),
    ("Grandfather Ebbe was born in the village of", "Drummelow"),
    ("The blue locker opens with the code", "5816"),
    ("The winning horse is called", "Thunderplum"),
    ("Professor Adeyemi collects antique", "thimbles"),
    ("The next meeting will be chaired by", "Ignatius"),
)
POOR_RECALL = 0.5


@dataclass(frozen=True)
class Quiz:
    ids: list[int]
    questions: list[tuple[list[int], list[int]]]  # each fact's cue, and its answer


def plant(text: Sequence[int], tokenizer: Tokenizer) -> Quiz:
    """The facts go in at even distances. With a question, the quiz is no longer than the text."""
    sentences, questions = [], []
    for cue, answer in FACTS:
        whole = tokenizer.encode(f"\n{cue} {answer}")
        cue_length = shared_length(tokenizer.encode(f"\n{cue}"), whole)
        questions.append((whole[:cue_length], whole[cue_length:]))
        sentences.append(tokenizer.encode(f"\n{cue} {answer}.\n"))
    longest = max(map(len, sentences))
    count = min(len(FACTS), len(text) // longest - 2)
    if count < 2:
        raise AneLlamaError(
            f"`recall` needs room for its facts. Set `tokens` to {4 * longest} or more."
        )

    filler = len(text) - longest - sum(map(len, sentences[:count]))
    ids: list[int] = []
    used = 0
    for number, sentence in enumerate(sentences[:count]):
        place = max(int((number + 0.5) * filler / count), 1)
        ids += [*text[used:place], *sentence]
        used = place
    return Quiz([*ids, *text[used:filler]], questions[:count])


def recall(session: Session, quiz: Quiz) -> float:
    """The share of the facts that greedy decoding completes exactly. No question sees another."""
    manager, right = session.manager, 0
    for cue, answer in quiz.questions:
        prompt = [*quiz.ids, *cue]
        cached = manager.reuse(prompt, manager.n_sinks)
        for _ in session.feed(quiz.ids[cached:]):
            pass
        logits = session.logits([*prompt, *answer[:-1]][manager.position :])
        if logits[-len(answer) :].argmax(1).tolist() == answer:
            right += 1
    return right / len(quiz.questions)
