"""OpenAI's requests, and what each asks of the model."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ane_llama.errors import AneLlamaError
from ane_llama.runtime.chat import checked_tools, function_of
from ane_llama.runtime.model import Model, Request
from ane_llama.runtime.sampling import DecodingOptions
from ane_llama.server.forced_call import call_schema

_COMPLETION_TOKENS = 16  # OpenAI's default

_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Stops = Annotated[list[_Stop], Field(max_length=16)]
_OnePrompt = Annotated[list[str], Field(min_length=1, max_length=1)]
_Zero = Annotated[float, Field(ge=0, le=0)]
_NoEntries = Annotated[dict[str, Any], Field(max_length=0)]


class _Strict(BaseModel):
    """A field that is not listed, or has a value that is not, is one that we cannot honour."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _NamedSchema(_Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    definition: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise AneLlamaError(
                'response_format has a "json_schema" exactly when that is its "type".'
            )
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class _FunctionName(_Strict):
    name: str


class _NamedToolChoice(_Strict):
    type: Literal["function"]
    function: _FunctionName


class _Body(_Strict):
    """The fields of both routes."""

    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_tokens: _Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: _Stop | _Stops | None = None
    response_format: _ResponseFormat | None = None

    # These do not bear on the answer. There is only one model, under any name.
    model: str | None = None
    user: str | None = None

    # These are accepted only at their defaults.
    n: Literal[1] | None = None
    frequency_penalty: _Zero | None = None
    presence_penalty: _Zero | None = None
    logit_bias: _NoEntries | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _options(self, servers: DecodingOptions, n_steps: int | None) -> DecodingOptions:
        """The server's own options, with the request's."""
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return replace(
            servers,
            n_steps=n_steps,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            stop=stop or (),
            json_schema=self.response_format.as_schema() if self.response_format else None,
        )


class Completion(_Body):
    prompt: str | _OnePrompt

    # These are accepted only at their defaults.
    best_of: Literal[1] | None = None
    echo: Literal[False] | None = None
    logprobs: None = None
    suffix: Literal[""] | None = None

    def request(self, model: Model, servers: DecodingOptions) -> Request:
        prompt = self.prompt if isinstance(self.prompt, str) else self.prompt[0]
        options = self._options(servers, self.max_tokens or _COMPLETION_TOKENS)
        return model.prompt_request(prompt, options)


class ChatCompletion(_Body):
    messages: list[dict[str, Any]]
    max_completion_tokens: _Count | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    metadata: dict[str, str] | None = None

    # These are accepted only at their defaults.
    store: Literal[False] | None = None
    logprobs: Literal[False] | None = None
    top_logprobs: Literal[0] | None = None

    def request(self, model: Model, servers: DecodingOptions) -> Request:
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit]
        options = self._options(servers, min(limits, default=None))

        tools = None if self.tool_choice == "none" else checked_tools(self.tools)
        if tools and options.json_schema is not None:
            raise AneLlamaError(
                "a response_format leaves no way to call a tool. "
                'Leave out one, or set tool_choice to "none".'
            )
        functions = [function_of(tool) for tool in tools or ()]
        if self.tool_choice not in (None, "auto", "none"):
            options = replace(options, json_schema=call_schema(self._chosen(functions)))
        elif any(function.get("strict") for function in functions):
            raise AneLlamaError(
                'a tool can be "strict" only when tool_choice is "required" or names a function.'
            )

        return model.chat_request(
            [_with_usual_role(message) for message in self.messages],
            options=options,
            tools=tools,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    def _chosen(self, functions: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Those of which one must be called."""
        if isinstance(self.tool_choice, _NamedToolChoice):
            name = self.tool_choice.function.name
            functions = [function for function in functions if function["name"] == name]
        if not functions:
            raise AneLlamaError("tool_choice asks for a function that is not among the tools.")
        return functions


def _with_usual_role(message: dict[str, Any]) -> dict[str, Any]:
    return message | {"role": "system"} if message.get("role") == "developer" else message
