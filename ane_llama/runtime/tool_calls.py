"""Finding the tool calls in a reply: only in the template's form, and never a quoted one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.spelled_text import SpelledText, unfinished_start
from ane_llama.tokenizers.call_form import CallForm, spaced
from ane_llama.tokenizers.call_syntax import Call, Cursor, Malformed, Tools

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
_REST_OF_A_SENTENCE = re.compile(r"(?:[ ,][^\"{(<=]*)?[.!?]\s*")  # with no sign of any syntax
# The start of a bare call, cut off too early to tell it from an answer.
_STUB = re.compile(r'[\[{<]\s*\{?\s*"?[\w.-]*"?\s*')
_CODE_CALL = re.compile(r"[\w.]+\(")
_NOT_BUILT = "the chat template's form of a call is not one that ane-llama reads"
_EXCERPT_LENGTH = 200


class UnreadableCall(AneLlamaError):
    """The model wrote a tool call that cannot be used."""


@dataclass(frozen=True)
class CallRun:
    """Calls that follow one another in a reply, or what was meant as such."""

    start: int
    end: int
    calls: list[Call] = field(default_factory=list)
    problem: str | None = None
    unfinished: bool = False  # more text could have mended the problem


class CallReader(ABC):
    """Reads the calls of a reply, whole or so far. It keeps nothing from one reading to the next.

    `prompt_end` shows whether the reply begins as reasoning.
    """

    def __init__(self, form: CallForm, tools: Tools, prompt_end: str = ""):
        self._form = form
        self._tools = tools
        self._closing_of = dict(form.think_tags)
        opened = (tag for tag in self._closing_of if prompt_end.rstrip().endswith(tag))
        self._open_tag = next(opened, None)

    @abstractmethod
    def plain_length(self, reply: SpelledText) -> int:
        """How much of an unfinished reply is no part of a call, whatever follows."""

    @abstractmethod
    def _runs(self, reply: SpelledText, cut_short: bool) -> list[CallRun]:
        """All that was meant as calls, in order."""

    def read(self, reply: SpelledText, cut_short: bool) -> list[CallRun]:
        """The parts of a whole reply that are not text. One that was cut in a call has no calls."""
        runs = self._runs(reply, cut_short)
        for index, run in enumerate(runs):
            if cut_short and run.unfinished:
                return [CallRun(each.start, each.end) for each in runs[: index + 1]]
            problem = run.problem or self._unknown_tool(run.calls)
            if problem:
                excerpt = reply.text[run.start : run.end].strip()[:_EXCERPT_LENGTH]
                raise UnreadableCall(
                    f"the model wrote a tool call that cannot be used, because {problem}: "
                    f"{excerpt!r}. Ask again, or use another model."
                )
        return runs

    def is_closed_by(self, text: str) -> bool:
        return bool(self._form.closing) and text.strip() == self._form.closing

    def _unknown_tool(self, calls: Sequence[Call]) -> str | None:
        unknown = [call.name for call in calls if call.name not in self._tools]
        return f'"{unknown[0]}" is not among the tools' if unknown else None

    def _read_calls(self, cursor: Cursor) -> list[Call]:
        start, problems = cursor.position, []
        for syntax in self._form.syntaxes:
            try:
                return syntax.read(cursor, self._tools)
            except Malformed as problem:
                cursor.position = start
                problems.append(problem)
        raise problems[0] if problems else Malformed(_NOT_BUILT)

    def _reasoning_end(self, text: str, tag: str, position: int) -> int | None:
        closing = self._closing_of[tag]
        found = text.find(closing, position)
        return None if found < 0 else found + len(closing)

    def _after_prompts_reasoning(self, text: str) -> int | None:
        return self._reasoning_end(text, self._open_tag, 0) if self._open_tag else 0


class TaggedCallReader(CallReader):
    """For a form whose calls begin with a tag."""

    def __init__(self, form: CallForm, tools: Tools, prompt_end: str = ""):
        super().__init__(form, tools, prompt_end)
        tags = [form.trigger, *self._closing_of, *self._closing_of.values()]
        landmarks = [*map(re.escape, tags), _FENCED_CODE, _INLINE_CODE]
        self._landmarks = re.compile("|".join(landmarks), re.DOTALL | re.MULTILINE)

    def plain_length(self, reply: SpelledText) -> int:
        opening = self._next_opening(reply, self._after_prompts_reasoning(reply.text), [])
        return unfinished_start(reply.text, self._form.trigger) if opening is None else opening

    def _runs(self, reply: SpelledText, cut_short: bool) -> list[CallRun]:
        if cut_short:
            reply = self._with_whole_trigger(reply)
        runs: list[CallRun] = []
        position = self._after_prompts_reasoning(reply.text)
        while (start := self._next_opening(reply, position, runs)) is not None:
            run = self._run_at(reply.text, start)
            position = start + len(self._form.trigger) if run.problem else run.end
            if not self._is_only_mentioned(reply, run):
                runs.append(run)
        if runs and self._amid_prose(reply, runs):
            problem = "it has text before and after it, and may be only an example"
            runs.append(CallRun(runs[0].start, runs[-1].end, problem=problem))
        return runs

    def _is_only_mentioned(self, reply: SpelledText, run: CallRun) -> bool:
        """Whether a sentence goes on after the call, or after tags with no call in them."""
        if not run.problem:
            return bool(_first_line(reply[run.end :].shown).strip())
        after_tags = _first_line(reply.text[run.start + len(self._form.trigger) :])
        if self._form.closing:
            after_tags = after_tags.rpartition(self._form.closing)[2]
        return bool(_REST_OF_A_SENTENCE.fullmatch(after_tags))

    def _with_whole_trigger(self, reply: SpelledText) -> SpelledText:
        """A reply that was cut inside the opening tag was cut in a call."""
        written = len(reply) - unfinished_start(reply.text, self._form.trigger)
        return reply + SpelledText.plain(self._form.trigger[written:]) if written else reply

    def _next_opening(
        self, reply: SpelledText, position: int | None, earlier: list[CallRun]
    ) -> int | None:
        """Where the next call begins. It empties `earlier` if those prove to be in reasoning."""
        answer_start = position or 0
        while position is not None:
            found = self._landmarks.search(reply.text, position)
            if not found:
                break
            position = found.end()
            before = reply[answer_start : found.start()]
            if found[0] == self._form.trigger:
                is_special_token = not reply.printed[found.start()]
                if is_special_token or _may_precede_a_call(before.shown):
                    return found.start()
            elif found[0] in self._closing_of:
                end = self._reasoning_end(reply.text, found[0], position)
                if end is not None:
                    position = answer_start = end
                elif _begins_reasoning(before.shown, after=reply.text[position:]):
                    break
            elif found[0] in self._closing_of.values():  # of reasoning that had no opening tag
                earlier.clear()
                answer_start = position
        return None

    def _run_at(self, text: str, start: int) -> CallRun:
        form, cursor = self._form, Cursor(text, start)
        calls: list[Call] = []
        while _skip_to_next_call(cursor, re.escape(form.trigger)):
            call_start = cursor.position
            try:
                cursor.expect(spaced(form.opening), form.opening)
                calls += self._read_calls(cursor)
                if form.closing:
                    cursor.expect(spaced(form.closing), form.closing)
            except Malformed as problem:
                closed = form.closing and form.closing in text[call_start:]
                return CallRun(start, len(text), problem=str(problem), unfinished=not closed)
        return CallRun(start, cursor.position, calls)

    def _amid_prose(self, reply: SpelledText, runs: Sequence[CallRun]) -> bool:
        answer_start = 0
        for closing in self._closing_of.values():
            found = reply.text.rfind(closing, 0, runs[0].start)
            if found >= 0:
                answer_start = max(answer_start, found + len(closing))
        before, after = reply[answer_start : runs[0].start], reply[runs[-1].end :]
        return bool(before.shown.strip() and after.shown.strip())


class BareCallReader(CallReader):
    """For a form with no tag. The answer is a call only if it is nothing else."""

    def __init__(self, form: CallForm, tools: Tools, prompt_end: str = ""):
        super().__init__(form, tools, prompt_end)
        names = "|".join(map(re.escape, tools))
        beginnings = [syntax.beginning(names) for syntax in form.syntaxes] or [rf"(?:{names})\b"]
        self._beginning = re.compile("|".join(beginnings), re.DOTALL)

    def plain_length(self, reply: SpelledText) -> int:
        start = self._answer_start(reply.text)
        if start is None:
            return len(reply)
        answer = reply[start:].shown.lstrip()
        names_a_tool = any(answer.startswith(name[: len(answer)]) for name in self._tools)
        if names_a_tool or answer.startswith(("[", "{", "<")):
            return start
        may_be_code = not reply.printed[start] and _CODE_CALL.match(answer + "(")
        return start if may_be_code else len(reply)

    def _runs(self, reply: SpelledText, cut_short: bool) -> list[CallRun]:
        start = self._answer_start(reply.text)
        if start is None or not reply[start:].shown.strip():
            return []
        body = reply.printed.index(1, start)
        answer = reply.text[body:].lstrip()
        is_stub = cut_short and _STUB.fullmatch(answer)
        # Llama 3 may put a special token before a call, and then may write the call as code.
        is_code = body > start and _CODE_CALL.match(answer)
        if not (is_stub or is_code or self._beginning.match(answer)):
            return []
        cursor = Cursor(reply.text, body)
        try:
            calls = self._read_calls(cursor)
            while _skip_to_next_call(cursor, self._beginning.pattern):
                calls += self._read_calls(cursor)
        except Malformed as problem:
            return [CallRun(start, len(reply), problem=str(problem), unfinished=True)]
        if self._form.closing:
            cursor.accept(spaced(self._form.closing))
        rest = reply[cursor.position :].shown.strip()
        return [] if rest not in ("", ";") else [CallRun(start, len(reply), calls)]

    def _answer_start(self, text: str) -> int | None:
        """After any reasoning and white space. None while the reasoning is open."""
        position = self._after_prompts_reasoning(text)
        while position is not None:
            position = len(text) - len(text[position:].lstrip())
            opened = [tag for tag in self._closing_of if text.startswith(tag, position)]
            if not opened:
                break
            position = self._reasoning_end(text, opened[0], position)
        return position


def call_reader(form: CallForm, tools: Tools, prompt_end: str = "") -> CallReader:
    kind = TaggedCallReader if form.opening else BareCallReader
    return kind(form, tools, prompt_end)


def _skip_to_next_call(cursor: Cursor, beginning: str) -> bool:
    """Passes any separator, if a call follows it. `beginning` is a pattern."""
    return bool(cursor.accept(rf"[,;]?\s*(?={beginning})"))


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
