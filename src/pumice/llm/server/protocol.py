"""The bodies of requests, with OpenAI's fields, ranges and defaults. Any other field is refused."""

import codecs
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from pumice.llm.engine.sampler import MOST_LOGPROBS
from pumice.llm.server.errors import ApiError, invalid

Penalty: TypeAlias = Annotated[float, Field(ge=-2, le=2)]
Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Name: TypeAlias = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_-]{1,64}$")]
Stop: TypeAlias = Annotated[str, Field(min_length=1)]
T = TypeVar("T")
Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
"""Or a long list of bad items would cost an error for each."""


class _Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """A field that is null has its default."""
        return {name: x for name, x in given.items() if x is not None} if isinstance(given, dict) else given


class StreamOptions(_Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(_Fields):
    """What both endpoints take."""

    model: str
    n: Annotated[int, Field(ge=1, le=128)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Share = 1
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    # Other local servers have these.
    top_k: Annotated[int, Field(ge=0)] = 0
    min_p: Share = 0
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] = 1
    ignore_eos: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            parsed = cls.model_validate(from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False))
        except ValidationError as error:
            raise _first_of(error) from None
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from None
        parsed.check()
        return parsed

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def choices(self) -> int:
        return self.n

    def check(self) -> None:
        """The rules that involve several fields."""
        if self.stream_options is not None and not self.stream:
            raise invalid("stream_options", "it needs stream=true")


class CompletionBody(Body):
    prompt: str | Items[int] | Items[str] | Items[Items[int]] = ""
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Annotated[int, Field(ge=0, le=5)] | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        """Each is a text or its tokens."""
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    @property
    def choices(self) -> int:
        return self.n * len(self.prompts)

    def check(self) -> None:
        super().check()
        if self.best_of not in (None, self.n):
            raise invalid("best_of", "only the value of n is supported", "unsupported_value")
        if self.echo and self.logprobs is not None:
            raise invalid("echo", "the prompt's logprobs are not supported", "unsupported_value")


class TextPart(_Fields):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: Any = None


class _Echoed(_Fields):
    """Clients send back what they got, with whatever their library has added."""

    model_config = ConfigDict(extra="allow")


class CalledFunction(_Echoed):
    name: str
    arguments: str


class ToolCall(_Echoed):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Echoed):
    """Its other fields, such as `name`, go to the chat template."""

    role: Literal["developer", "system", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    tool_calls: Items[ToolCall] = []
    audio: None = None
    function_call: None = None


class Function(_Fields):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(_Fields):
    type: Literal["function"]
    function: Function


class AllowedTools(_Fields):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class AllowedToolChoice(_Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class JsonSchema(_Fields):
    name: Name
    description: str | None = None
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class ChatBody(Body):
    messages: Annotated[Items[Message], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MOST_LOGPROBS)] | None = None
    response_format: ResponseFormat = ResponseFormat()
    tools: Annotated[Items[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolChoice = "auto"
    parallel_tool_calls: bool = True
    modalities: Items[Literal["text"]] = []
    reasoning_effort: None = None
    # None of these changes the answer.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None

    @property
    def schema_of_reply(self) -> dict[str, Any] | None:
        if self.response_format.json_schema is not None:
            return self.response_format.json_schema.definition
        return {"type": "object"} if self.response_format.type == "json_object" else None

    def callable_functions(self) -> tuple[list[Function], bool]:
        """Those that the reply may call, and whether it must call one."""
        functions, choice = {x.function.name: x.function for x in self.tools}, self.tool_choice
        if len(functions) < len(self.tools):
            raise invalid("tools", "two functions have the same name")
        if isinstance(choice, str):
            named, mode = [] if choice == "none" else self.tools, choice
        elif isinstance(choice, Tool):
            named, mode = [choice], "required"
        else:
            named, mode = choice.allowed_tools.tools, choice.allowed_tools.mode
        names = list(dict.fromkeys(x.function.name for x in named))
        if unknown := [name for name in names if name not in functions]:
            raise invalid("tool_choice", f"tools has no function {unknown[0]}")
        if mode == "required" and not names:
            raise invalid("tool_choice", "it requires a call, but there are no tools")
        return [functions[name] for name in names], mode == "required"

    def check(self) -> None:
        super().check()
        if self.top_logprobs is not None and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs=true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise invalid("max_tokens", "it differs from max_completion_tokens")
        if (self.response_format.type == "json_schema") != (self.response_format.json_schema is not None):
            raise invalid(
                "response_format", 'json_schema goes with the type "json_schema", and only with that'
            )
        for at, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise invalid(f"messages[{at}].content", "it is missing", "missing_required_parameter")
        if (self.callable_functions()[0] or self.schema_of_reply is not None) and self.ignore_eos:
            raise invalid("ignore_eos", "a reply with tools or a response_format must be able to end")


def _first_of(error: ValidationError) -> ApiError:
    """Where a field has several types, the one that got furthest is what was meant."""
    errors = error.errors(include_url=False, include_input=False)
    found = max((x for x in errors if x["loc"][:1] == errors[0]["loc"][:1]), key=lambda x: len(x["loc"]))
    is_unknown = found["type"] == "extra_forbidden"
    steps = [
        x for at, x in enumerate(found["loc"], 1) if _is_field(x) or (is_unknown and at == len(found["loc"]))
    ]
    param = "".join(f"[{x}]" if isinstance(x, int) else f".{x}" for x in steps).removeprefix(".")[:200]
    if not param:
        return ApiError(400, "the body must be a JSON object")
    if is_unknown or found["type"] == "none_required":
        return invalid(param, "this server does not support it", "unsupported_parameter")
    return invalid(
        param, found["msg"], "missing_required_parameter" if found["type"] == "missing" else "invalid_value"
    )


def _is_field(step: int | str) -> bool:
    """pydantic also names the member of a union, such as `str` or `list[int]`."""
    return isinstance(step, int) or (step.isidentifier() and step.islower() and step != "str")
