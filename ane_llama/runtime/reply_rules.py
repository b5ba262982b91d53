"""What one request's reply may be: where its reasoning and calls are, and the grammars on it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from llguidance import LLMatcher

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.grammar import Branch, Grammar, Vocabulary, checked_json_rule
from ane_llama.runtime.lark_text import Rules, space
from ane_llama.runtime.reasoning import ThinkTags
from ane_llama.runtime.tools.finding import CallFinder, call_finder
from ane_llama.runtime.tools.lark import calls_grammar
from ane_llama.runtime.tools.toolbox import Toolbox
from ane_llama.tokenizers import Tokenizer
from ane_llama.tokenizers.reply_form import BARE_JSON, USUAL_THINK_TAGS, CallForm, ReplyForm, Tags

_PROMPT_END_TOKENS = 32  # enough to spell any tag that opens reasoning
_SCHEMA, _TOOLS = "`json_schema`", "a schema of `tools`"


@dataclass(frozen=True)
class ReplyRules:
    """Grammars are compiled when they are first needed, since that reads the whole vocabulary."""

    vocabulary: Callable[[], Vocabulary]
    form: ReplyForm = field(default_factory=ReplyForm)
    think: ThinkTags = field(default_factory=ThinkTags)
    schema: Mapping[str, Any] | None = None
    toolbox: Toolbox | None = None
    end_ids: frozenset[int] = frozenset()  # that end it, beside the model's stop ids

    def __post_init__(self) -> None:
        """Refuse a schema that cannot be enforced, before anything is generated."""
        for name, schema in self.toolbox.strict.items() if self.toolbox else ():
            checked_json_rule(schema, f'the "strict" schema of {name}')
        if self.binds_answer:
            _ = self.first

    def for_a_call(self) -> "ReplyRules":
        """The rules from where any reasoning is over, and a call must come."""
        assert self.toolbox
        return replace(self, think=ThinkTags(), toolbox=replace(self.toolbox, required=True))

    @property
    def must_call(self) -> bool:
        return bool(self.toolbox and self.toolbox.required)

    @property
    def binds_answer(self) -> bool:
        """Whether a grammar holds the whole answer, and not only the calls in it."""
        return self.schema is not None or self.must_call

    @cached_property
    def finder(self) -> CallFinder | None:
        if self.toolbox is None:
            return None
        form = self.form
        if not form.calls and (self.binds_answer or not form.unread_trigger):
            form = ReplyForm(calls=BARE_JSON)
        beside_schema = self.binds_answer and not self.must_call
        return call_finder(form, self.think.tags, self.toolbox.callable, beside_schema)

    @cached_property
    def first(self) -> Grammar:
        """For a bound answer, from the reply's start. The model may choose to reason first."""
        vocabulary, openings = self.vocabulary(), []
        for opening, _ in (tags for tags in self.think.tags if tags in self.form.think_tags):
            source = f"start: {Rules(vocabulary.special_ids).text(opening)}"
            openings.append(Branch(vocabulary.matcher(source, _SCHEMA), by_choice=True))
        return Grammar(vocabulary, [*self._answers(), *openings])

    @cached_property
    def after_reasoning(self) -> Grammar:
        return Grammar(self.vocabulary(), self._answers(before=f"/{space()}/"))

    @cached_property
    def calls(self) -> Grammar:
        """From where the model began a call of its own accord."""
        return Grammar(self.vocabulary(), [self._chosen_calls(form) for form in self._call_forms])

    @property
    def _call_forms(self) -> Sequence[CallForm]:
        return self.finder.forms if self.finder else ()

    def _answers(self, before: str = "") -> list[Branch]:
        if self.must_call:
            return [Branch(self._call_matcher(self._call_forms[0], before, several=False))]
        source = f"start: {before} answer\nanswer: {checked_json_rule(self.schema, _SCHEMA)}"
        answer = Branch(self.vocabulary().matcher(source, _SCHEMA))
        # A model that would rather write prose is led to the answer, and not to one more call.
        calls = [replace(self._chosen_calls(f, before), by_choice=True) for f in self._call_forms]
        return [answer, *calls]

    def _chosen_calls(self, form: CallForm, before: str = "") -> Branch:
        loose = self._call_matcher(form, before, loose=True)
        return Branch(loose, guide=self._call_matcher(form, before))

    def _call_matcher(
        self, form: CallForm, before: str, loose: bool = False, several: bool = True
    ) -> LLMatcher:
        assert self.toolbox
        vocabulary, tools = self.vocabulary(), self.toolbox.callable
        try:
            rules = calls_grammar(form, tools, vocabulary.special_ids, loose=loose, several=several)
        except RecursionError as error:
            raise AneLlamaError(f"{_TOOLS} is nested too deeply. Use a simpler one.") from error
        return vocabulary.matcher(rules.source(before), _TOOLS)


def prompt_rules(
    tokenizer: Tokenizer, vocabulary: Callable[[], Vocabulary], ids: Sequence[int], schema: Any
) -> ReplyRules:
    """Here only the model's own tags mark reasoning, or one that the prompt has opened."""
    own = tuple(tokenizer.think_tags())
    think = replace(_think_tags(tokenizer, ids, own), tags=own)
    return ReplyRules(vocabulary, ReplyForm(think_tags=own), think, schema)


def chat_rules(
    tokenizer: Tokenizer,
    vocabulary: Callable[[], Vocabulary],
    ids: Sequence[int],
    schema: Any,
    toolbox: Toolbox | None,
    form: ReplyForm,
) -> ReplyRules:
    added = tokenizer.added_names()
    end_ids = frozenset(id_ for id_, name in added.items() if toolbox and name == form.end_tag)
    think = _think_tags(tokenizer, ids, form.think_tags)
    return ReplyRules(vocabulary, form, think, schema, toolbox, end_ids)


def _think_tags(tokenizer: Tokenizer, ids: Sequence[int], own: Sequence[Tags]) -> ThinkTags:
    tags = tuple(dict.fromkeys((*own, *USUAL_THINK_TAGS)))
    return ThinkTags.after(tokenizer.spelled(ids[-_PROMPT_END_TOKENS:]), tags)


def ending_before(form: ReplyForm, tokenizer: Tokenizer, stop_ids: Collection[int]) -> ReplyForm:
    """A stop token ends the reply unseen, so no call can close with one."""
    stop_names = [name for id_, name in tokenizer.added_names().items() if id_ in stop_ids]

    def cut(text: str) -> str:
        for name in stop_names:
            text = text.partition(name)[0]
        return text

    calls = (
        replace(
            each,
            after_arguments=cut(each.after_arguments),
            no_arguments=cut(each.no_arguments),
            closing=cut(each.closing),
        )
        for each in form.calls
    )
    return replace(form, calls=tuple(calls))
