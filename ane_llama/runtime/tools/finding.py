"""Finding the tool calls in an answer: only in the model's form, and never a quoted one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import regex

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.spelled_text import SpelledText, unfinished_start
from ane_llama.runtime.tools.syntax import NAME, Cursor, Malformed, any_of, read_calls, spaced
from ane_llama.runtime.tools.toolbox import Call, Tools
from ane_llama.tokenizers.reply_form import CallForm, ReplyForm, Tags

# A fence counts at the start or the end of a line. Inside a line it is only spoken of.
_OPENING_FENCE = r"(?:^[ \t]*|(?=[`~]+\w*[ \t]*\n))(?P<fence>`{3,}+|~{3,}+)(?![^\n]*`)"
_CLOSING_FENCE = r"^[ \t]*(?P=fence)[`~]*|(?P=fence)[ \t]*$"
_FENCED_CODE = rf"{_OPENING_FENCE}.*?(?:{_CLOSING_FENCE}|\Z)"
_INLINE_CODE = r"`[^`\n]+`"
_CODE_INDENT = "    "

_SENTENCE_END = r"(?<!\b\w\.\w)[.!?:\u2026\u3002\uff01\uff1a\uff1f]"  # and not that of "e.g."
_EMOJI = r"[\u2600-\u27bf\ufe0f\U0001f300-\U0001faff]"
# Text that a call may follow on its line: a whole sentence, or a word with no space after it.
_OUTSIDE_A_SENTENCE = re.compile(rf"(?:(?:{_SENTENCE_END}|{_EMOJI})[)*]*\s*|\w[)*]*)\Z")
_CODE_CALL = regex.compile(r"[\w.]+\(")
_SEPARATORS = " \t\r\n,;"  # between two runs of calls
_NOT_BUILT = "the chat template's form of a call is not one that ane-llama reads"
_EXCERPT_LENGTH = 200


class UnreadableCall(AneLlamaError):
    """The model wrote a tool call that cannot be used."""


@dataclass(frozen=True)
class CallRun:
    """Calls that follow one another in an answer, or what was meant as such."""

    start: int
    end: int
    calls: list[Call] = field(default_factory=list)
    problem: str | None = None


class CallFinder(ABC):
    """Reads the calls of an answer, whole or so far. It keeps nothing between readings.

    With `beside_schema`, the answer is either calls from its start or JSON, which is then text.
    """

    def __init__(self, forms: Sequence[CallForm], tools: Tools, beside_schema: bool):
        self.forms = forms
        self.tools = tools
        self._beside_schema = beside_schema

    @abstractmethod
    def begun(self, answer: SpelledText, after: int) -> int | None:
        """Where a call has begun, at `after` or later."""

    @abstractmethod
    def so_far(self, answer: SpelledText) -> tuple[list[CallRun], int]:
        """How much of an unfinished answer is decided, after the calls within that much."""

    @abstractmethod
    def _runs(self, answer: SpelledText, cut_short: bool) -> list[CallRun]:
        """All that was meant as calls, in order."""

    def read(self, answer: SpelledText, cut_short: bool) -> list[CallRun]:
        """The parts of a whole answer that are not text. If it was cut in a call, none counts."""
        runs = self._runs(answer, cut_short)
        if cut_short and any(run.problem for run in runs):
            return [CallRun(run.start, run.end) for run in runs]
        for run in runs:
            problems = [run.problem, *(call.problem(self.tools) for call in run.calls)]
            for problem in filter(None, problems):
                excerpt = answer.text[run.start : run.end].strip()[:_EXCERPT_LENGTH]
                raise UnreadableCall(
                    f"the model wrote a tool call that cannot be used, because {problem}: "
                    f"{excerpt!r}. Ask again, or use another model."
                )
        return runs

    def is_closed_by(self, text: str) -> bool:
        endings = (form.after_arguments + form.closing for form in self.forms)
        return bool(text.strip()) and any(ending.endswith(text.strip()) for ending in endings)

    def _run_at(self, text: str, start: int, beginning: str) -> CallRun:
        """`beginning` is a pattern for the start of more calls."""
        cursor = Cursor(text, start)
        try:
            calls = self._read_calls(cursor)
            while cursor.accept(rf"[,;]?\s*(?={beginning})"):
                calls += self._read_calls(cursor)
        except Malformed as problem:
            return CallRun(start, len(text), problem=str(problem))
        return CallRun(start, cursor.position, calls)

    def _read_calls(self, cursor: Cursor) -> list[Call]:
        start, problems = cursor.position, []
        for form in self.forms:
            try:
                return read_calls(cursor, form, self.tools)
            except Malformed as problem:
                problems.append((cursor.position, problem))
                cursor.position = start
        if not problems:
            raise Malformed(_NOT_BUILT)
        raise max(problems, key=lambda found: found[0])[1]  # of the form that got furthest


class TaggedFinder(CallFinder):
    """For a form whose calls begin with a trigger."""

    def __init__(
        self, form: ReplyForm, think_tags: Sequence[Tags], tools: Tools, beside_schema: bool
    ):
        super().__init__(form.calls, tools, beside_schema)
        self.trigger = form.unread_trigger or form.calls[0].trigger
        self._closing_of = dict(think_tags)
        tags = [self.trigger, *self._closing_of, *self._closing_of.values()]
        landmarks = [*map(re.escape, tags), _FENCED_CODE, _INLINE_CODE]
        self._landmarks = re.compile("|".join(landmarks), re.DOTALL | re.MULTILINE)

    def begun(self, answer: SpelledText, after: int) -> int | None:
        return self._next_opening(answer, after, [])

    def so_far(self, answer: SpelledText) -> tuple[list[CallRun], int]:
        if self._is_json(answer):
            return [], len(answer)
        end = unfinished_start(answer.text, self.trigger)
        if end < len(answer) and self.begun(self._with_whole_trigger(answer), 0) is None:
            end = len(answer)
        if self.trigger not in answer.text:
            return [], end
        # After a call, a closing tag would show that it was only reasoning.
        end = min([end, *(unfinished_start(answer.text, c) for c in self._closing_of.values())])
        runs = self._found(answer[: len(answer.text[:end].rstrip(_SEPARATORS))])
        if runs and not answer[runs[-1].end : end].shown.strip(_SEPARATORS):
            return runs[:-1], runs[-1].start
        return runs, end

    def _runs(self, answer: SpelledText, cut_short: bool) -> list[CallRun]:
        if self._is_json(answer):
            return []
        runs = self._found(self._with_whole_trigger(answer) if cut_short else answer)
        if runs and answer[: runs[0].start].shown.strip() and answer[runs[-1].end :].shown.strip():
            problem = "it has text before and after it, and may be only an example"
            runs.append(CallRun(runs[0].start, runs[-1].end, problem=problem))
        return runs

    def _is_json(self, answer: SpelledText) -> bool:
        start = answer.text.lstrip()[: len(self.trigger)]
        return self._beside_schema and not self.trigger.startswith(start)

    def _found(self, answer: SpelledText) -> list[CallRun]:
        runs: list[CallRun] = []
        position = 0
        while (start := self._next_opening(answer, position, runs)) is not None:
            run = self._run_at(answer.text, start, re.escape(self.trigger))
            position = run.end
            # Where a sentence goes on after the call, it is only mentioned.
            if not _first_line(answer[run.end :].shown).strip():
                runs.append(run)
        return runs

    def _with_whole_trigger(self, answer: SpelledText) -> SpelledText:
        """An answer that was cut inside the trigger was cut in a call."""
        written = len(answer) - unfinished_start(answer.text, self.trigger)
        return answer + SpelledText.plain(self.trigger[written:]) if written else answer

    def _next_opening(
        self, answer: SpelledText, position: int, earlier: list[CallRun]
    ) -> int | None:
        """Where the next call begins. It empties `earlier` if those prove to be in reasoning."""
        text_start = position
        while found := self._landmarks.search(answer.text, position):
            position = found.end()
            before = answer[text_start : found.start()]
            if found[0] == self.trigger:
                is_special_token = not answer.printed[found.start()]
                if is_special_token or _may_precede_a_call(before.shown):
                    return found.start()
            elif found[0] in self._closing_of:
                closing = self._closing_of[found[0]]
                end = answer.text.find(closing, position)
                if end >= 0:
                    position = text_start = end + len(closing)
                elif _begins_reasoning(before.shown, after=answer.text[position:]):
                    break
            elif found[0] in self._closing_of.values():  # of reasoning that had no opening tag
                earlier.clear()
                text_start = position
        return None


class BareFinder(CallFinder):
    """For a form with no trigger. The answer is a call only if it is nothing else."""

    def __init__(self, forms: Sequence[CallForm], tools: Tools, beside_schema: bool):
        super().__init__(forms, tools, beside_schema)
        self._beginning = regex.compile("|".join(_beginning(form, tools) for form in forms))

    def begun(self, answer: SpelledText, after: int) -> int | None:
        rest = answer.text[after:].lstrip(_SEPARATORS)
        start = len(answer) - len(rest) if after else _first_word(answer)
        return start if self._beginning.match(answer.text, start) else None

    def so_far(self, answer: SpelledText) -> tuple[list[CallRun], int]:
        start = _first_word(answer)
        if self.begun(answer, 0) is None:
            return [], 0 if self._may_begin(answer, start) else len(answer)
        run = self._run_at(answer.text, start, self._beginning.pattern)
        rest = answer[run.end :].shown.lstrip(_SEPARATORS)
        return [], 0 if self._beginning.match(rest, partial=True) else len(answer)

    def _runs(self, answer: SpelledText, cut_short: bool) -> list[CallRun]:
        start = _first_word(answer)
        if start == len(answer) or not self._may_begin(answer, start, partial=cut_short):
            return []
        run = self._run_at(answer.text, start, self._beginning.pattern)
        rest = answer[run.end :].shown.lstrip(_SEPARATORS)
        if rest and cut_short and self._beginning.match(rest, partial=True):
            return [CallRun(0, len(answer))]
        is_unusable = run.problem or any(call.problem(self.tools) for call in run.calls)
        if rest or (is_unusable and self._beside_schema and not cut_short):
            return []
        if run.problem and not cut_short and self._is_other_code(answer):
            return []
        return [CallRun(0, len(answer), run.calls, run.problem)]

    def _is_other_code(self, answer: SpelledText) -> bool:
        """Such as [f(x) for x in y], which begins as a call does and names no tool."""
        found = re.match(rf"\s*\[\s*({NAME})\(", answer.text)
        return found is not None and found[1] not in self.tools

    def _may_begin(self, answer: SpelledText, start: int, partial: bool = True) -> bool:
        # Llama 3 may put a special token before a call, and then may write the call as code.
        is_marked = bool(answer.text[:start].strip())
        patterns = [self._beginning, _CODE_CALL] if is_marked else [self._beginning]
        return any(pattern.match(answer.text, start, partial=partial) for pattern in patterns)


def _beginning(form: CallForm, tools: Tools) -> str:
    """A pattern for how a bare call begins, and neither prose nor an answer in JSON does."""
    around = form.around_json()
    after_name = around[0].rstrip(": ") if around else form.before_key
    names = any_of(tools) + (f"|{NAME}" if form.opening else "")
    if not after_name.strip():
        after_name = form.before_key
    return rf"{spaced(form.opening)}\s*(?:{names}){spaced(after_name)}"


def call_finder(
    form: ReplyForm, think_tags: Sequence[Tags], tools: Tools, beside_schema: bool = False
) -> CallFinder:
    if form.unread_trigger or form.calls[0].trigger:
        return TaggedFinder(form, think_tags, tools, beside_schema)
    return BareFinder(form.calls, tools, beside_schema)


def _first_word(answer: SpelledText) -> int:
    """Past white space and special tokens."""
    marked = zip(answer.text, answer.printed, strict=True)
    starts = (index for index, (c, printed) in enumerate(marked) if printed and not c.isspace())
    return next(starts, len(answer))


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def _last_line(text: str) -> str:
    return text.rpartition("\n")[2]


def _begins_reasoning(before: str, after: str) -> bool:
    """For a tag that is never closed. One inside a line is only spoken of."""
    return not _last_line(before).strip() or after.startswith("\n")


def _may_precede_a_call(before: str) -> bool:
    line = _last_line(before)
    if line.strip():
        return bool(_OUTSIDE_A_SENTENCE.search(line))
    is_code = line.expandtabs().startswith(_CODE_INDENT) and before.strip()
    return not is_code
