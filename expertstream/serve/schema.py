"""The bodies that routes take. A parameter that is not declared here is refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from expertstream.serve import limits
from expertstream.serve.failures import ApiError, invalid, unsupported

Stop = Annotated[str, Field(min_length=1, max_length=limits.LONGEST_STOP)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=limits.MOST_TOP_LOGPROBS)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
# Without fail_fast, a long list of mistakes would make as long a list of errors.
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]

# Features that we lack, with the values that ask for nothing, which clients send by default.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
    "cache_prompt": (True,),
}
# Labels for a provider's own records. They ask nothing of the answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationBody(Body):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[list[Stop], Field(max_length=limits.MOST_STOPS, fail_fast=True)] = []
    logit_bias: Annotated[
        dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=limits.MOST_BIASES),
    ] = {}
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repeat_penalty: Annotated[float, Field(gt=0)] | None = None  # llama.cpp's name
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None  # vLLM's

    @model_validator(mode="before")
    @classmethod
    def _only_what_matters(cls, given: dict[str, Any]) -> dict[str, Any]:
        for name, neutral in _NEUTRAL.items():
            if (value := given.pop(name, None)) is not None and value not in neutral:
                raise unsupported(name, f"{name} is not supported, except as {neutral[0]!r}")
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        return {name: value for name, value in given.items() if name not in _LABELS}


class ChatBody(GenerationBody):
    messages: Annotated[Objects, Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Objects = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


class CompletionBody(GenerationBody):
    prompt: Any
    logprobs: TopCount | None = None


class ResizeBody(Body):
    memory: str | int | None = None
    slots: int | None = None


B = TypeVar("B", bound=Body)


def parse(kind: type[B], body: bytes) -> B:
    try:
        given = from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"the body is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise ApiError(400, "invalid_json", "the body must be a JSON object")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
    param = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        raise unsupported(param, f"{param} is not a parameter that this server supports")
    raise invalid(param, f"{param}: {first['msg']}")
