"""OpenAI's requests, and what each asks of the model."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ane_llama.errors import AneLlamaError
from ane_llama.options import MOST_LOGPROBS
from ane_llama.runtime.model import Model
from ane_llama.runtime.reasoning import ThinkTags
from ane_llama.runtime.replying import Request
from ane_llama.runtime.sampling import DecodingOptions
from ane_llama.tokenizers import ChatTemplate
from ane_llama.tokenizers.reply_form import REASONING_KEYS

_COMPLETION_TOKENS = 16  # OpenAI's default
# The fields that are options under their own names.
_OPTIONS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"}
_OPTIONS |= {"presence_penalty", "frequency_penalty", "logit_bias"}

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Stops = Annotated[list[_Stop], Field(max_length=16)]
_OnePrompt = Annotated[list[str], Field(min_length=1, max_length=1)]


class Strict(BaseModel):
    """A field that is not listed, or has a value that is not, is one that we cannot honour."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    definition: Json | None = Field(None, alias="schema")


class _ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def as_schema(self) -> Json | None:
        return schema_of(self.type, self.json_schema.definition if self.json_schema else None)


def schema_of(kind: str, definition: Json | None) -> Json | None:
    if (kind == "json_schema") != (definition is not None):
        raise AneLlamaError('a format has a "schema" exactly when its "type" is "json_schema".')
    return {"type": "object"} if kind == "json_object" else definition


class _FunctionName(Strict):
    name: str


class _NamedToolChoice(Strict):
    type: Literal["function"]
    function: _FunctionName


class Body(Strict):
    """The fields of every route."""

    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    stop: _Stop | _Stops | None = None

    # These do not bear on the answer. There is only one model, under any name.
    model: str | None = None
    user: str | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _options(self, servers: DecodingOptions, **routes: Any) -> DecodingOptions:
        """The server's own options, with the request's."""
        return replace(servers, **self.model_dump(include=_OPTIONS), **routes)


class _Completing(Body):
    max_tokens: Count | None = None
    response_format: _ResponseFormat | None = None
    n: Literal[1] | None = None

    @property
    def _schema(self) -> Json | None:
        return self.response_format.as_schema() if self.response_format else None


class Completion(_Completing):
    prompt: str | _OnePrompt
    logprobs: Alternatives | None = None

    # These are accepted only at their defaults.
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None

    @property
    def text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.prompt[0]

    def request(self, model: Model, servers: DecodingOptions) -> Request:
        n_steps = self.max_tokens or _COMPLETION_TOKENS
        options = self._options(
            servers, n_steps=n_steps, logprobs=self.logprobs, json_schema=self._schema
        )
        request = model.prompt_request(self.text, options)
        if options.json_schema is None:  # the route has no other place for reasoning
            request = replace(request, rules=replace(request.rules, think=ThinkTags()))
        return request


class Chat(Body):
    """The fields of the routes that go through the chat template."""

    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    store: bool | None = None

    # These do not bear on the answer.
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None

    def _chat_request(
        self,
        model: Model,
        messages: list[Json],
        options: DecodingOptions,
        effort: str | None,
        **tools: Any,
    ) -> Request:
        template = model.chat_template
        return model.chat_request(
            [_as_the_template_reads_it(message, template) for message in messages],
            options=options,
            chat_template_kwargs=_for_effort(effort, template) | (self.chat_template_kwargs or {}),
            **tools,
        )


class ChatCompletion(_Completing, Chat):
    messages: list[Json]
    max_completion_tokens: Count | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedToolChoice | None = None
    reasoning_effort: Effort | None = None
    verbosity: str | None = None  # a hint, which no template takes
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None

    def request(self, model: Model, servers: DecodingOptions) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise AneLlamaError('"top_logprobs" needs "logprobs": true.')
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit]
        options = self._options(
            servers,
            n_steps=min(limits, default=None),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            json_schema=self._schema,
        )
        tools = self.model_dump(include={"tools", "tool_choice"})
        return self._chat_request(model, self.messages, options, self.reasoning_effort, **tools)


def _as_the_template_reads_it(message: Json, template: ChatTemplate) -> Json:
    if message.get("role") == "developer":
        return message | {"role": "system"}
    thoughts = [message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)]
    key = template.reply_form().reasoning_key if thoughts else None
    return message | {key: thoughts[0]} if key else message


def _for_effort(effort: str | None, template: ChatTemplate) -> Json:
    """It is a hint, which only some templates can pass on."""
    if effort is None:
        return {}
    variables = {"enable_thinking": effort not in ("none", "minimal"), "reasoning_effort": effort}
    return {name: value for name, value in variables.items() if template.uses(name)}
