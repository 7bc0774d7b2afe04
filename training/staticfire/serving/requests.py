"""Parses request bodies. It accepts the OpenAI parameters that are supported, and refuses the others."""

import json
import random
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from staticfire.config.errors import InputError, TooLongError
from staticfire.config.flags import Share, Text, build_config
from staticfire.config.storage import Json
from staticfire.data.chat.template import Turn
from staticfire.features.routing.folder import Method, TfidfWeight, WantedPrecision
from staticfire.features.routing.rows import plain_query
from staticfire.models.decoding.flags import DecodingFlags, Mode, Penalty, ToolFlags
from staticfire.models.decoding.tools import call_in_a_turn
from staticfire.serving.engine import ApiError, Routing, Writing
from staticfire.serving.text import AnswerStream

if TYPE_CHECKING:
    from staticfire.models.language_model import LanguageModel

AtLeastOne = Annotated[int, Field(ge=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
_AS_FLAGS = {
    *("temperature", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("mode", "diffusion_steps", "threshold"),
}

_WITHOUT_EFFECT = {
    *("user", "safety_identifier", "metadata", "service_tier", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "verbosity", "prediction"),
    *("parsed", "parsed_arguments", "index"),  # which OpenAI's client adds to an answer that is then sent back
}
_NEUTRAL: dict[str, list[Any]] = {
    **{"store": [False], "best_of": [1], "modalities": [["text"]], "function_call": ["none", "auto"]},
    **{name: [[]] for name in ("tools", "functions", "tool_calls", "annotations")},
}
"""These parameters are ignored at values that change nothing, which many clients send by default."""


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_the_harmless(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {
            name: value
            for name, value in values.items()
            if value is not None
            and name not in _WITHOUT_EFFECT
            and value not in _NEUTRAL.get(name, ())
            and not (name == "logprobs" and value is False)  # 0 asks for the chosen tokens' logprobs
        }

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            values = json.loads(content)
            json.dumps(values, ensure_ascii=False).encode()  # an escape may be half a character
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The request is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = error.errors()
            raise _refusal(next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])) from None


def _refusal(problem: Any) -> ApiError:
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".") or None
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"This server does not support {name}. Leave it out.", name, "unsupported_parameter")
    if problem["type"] == "missing":
        return ApiError(400, f"The request needs {name}.", name, "missing_required_parameter")
    cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should", 1).rstrip(".")
    cause = "it should be a JSON object" if problem["type"] == "model_type" else cause
    return ApiError(400, f"{name or 'The request'} is wrong: {cause}.", name, "invalid_value")


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class StreamOptions(Body):
    include_usage: bool = False


class JsonSchema(Body):
    """Every schema is enforced, whatever `strict` says."""

    name: str = ""
    description: str = ""
    strict: bool = False
    content: Annotated[Json, Field(alias="schema")]


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema needs the field json_schema, and no other type takes it")
        return self

    def settings(self) -> Json:
        if self.type == "text":
            return {}
        return {"json_schema": self.json_schema.content if self.json_schema else {"type": "object"}}


class WritingRequest(Body):
    """Holds the parameters that completions and chat completions share. The defaults are OpenAI's."""

    model: str | None = None
    max_tokens: AtLeastOne | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Share = 1.0
    seed: int | None = None
    n: AtLeastOne = 1
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)] = []
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^\d{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are not OpenAI's. They work as in the generate stage.
    top_k: AtLeastOne | None = None
    min_p: Share = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    regex: Text | None = None
    choices: Annotated[list[Text], Field(min_length=1)] | None = None
    mode: Mode | None = None
    diffusion_steps: AtLeastOne | None = None
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None

    parallel_tool_calls: bool = True

    input_name: ClassVar[str]
    _one_or_several = field_validator("stop", mode="before")(_as_list)

    def inputs(self) -> list[str] | list[list[Turn]]:
        raise NotImplementedError

    def settings(self) -> Json:
        """Returns the decoding flags that differ between the kinds of request."""
        raise NotImplementedError

    def works(self, model: "LanguageModel", adapter: int, default_mode: str) -> list[Writing]:
        """Returns the engine's work for each choice: `n` for each input, with consecutive seeds."""
        seed = random.getrandbits(62) if self.seed is None else self.seed
        works = list[Writing]()
        settings = {"max_new_tokens": None} | self.settings()
        asked = self._flags(model, settings, default_mode)
        if self.stop and (asked.rule or asked.forces_calls):
            raise ApiError(400, "A stop string could end a constrained answer before it is valid. Drop it.", "stop")
        for prompt in self.inputs():
            context, suffix = self._tokens(model, prompt, asked)
            room = model.longest_context(asked)[0] + 1 - len(context) - len(suffix)
            count = min(settings["max_new_tokens"] or room, room)
            for number in range(self.n):
                flags = asked.model_copy(update={"max_new_tokens": count, "seed": (seed + number) % 2**63})
                text = AnswerStream(model.guides[0], flags, context, self.stop, continues=isinstance(prompt, str))
                works.append(
                    Writing(choice=len(works), context=context, suffix=suffix, flags=flags, text=text, adapter=adapter)
                )
        return works

    def _flags(self, model: "LanguageModel", own: Json, default_mode: str) -> DecodingFlags:
        """Adds one group of parameters at a time, so that a refusal can name the one at fault."""
        sampling = self.model_dump(include=_AS_FLAGS, exclude_none=True)
        sampling |= {"top_k": self.top_k if self.top_p else 1, "top_p": self.top_p if 0 < self.top_p < 1 else None}
        tools = {name: own[name] for name in ToolFlags.model_fields if name in own}
        rest = {name: value for name, value in own.items() if name not in (*tools, "max_new_tokens")}
        groups: dict[str, Json] = {
            "suffix" if own.get("suffix") else "mode": {"mode": default_mode, "chat": False} | rest | sampling,
            "logit_bias": {"logit_bias": self.logit_bias or None},
            "response_format": self.response_format.settings(),
            "regex": {"regex": self.regex},
            "choices": {"choices": self.choices},
            "tools": tools,
        }
        settings: Json = {}
        for param, group in groups.items():
            if given := {name: value for name, value in group.items() if value is not None}:
                try:
                    model.require_served(flags := build_config(DecodingFlags, settings := settings | given))
                except InputError as error:
                    raise ApiError(400, str(error), param, "invalid_value") from None
        return flags

    def _tokens(
        self, model: "LanguageModel", prompt: str | list[Turn], flags: DecodingFlags
    ) -> tuple[list[int], list[int]]:
        try:
            return model.checked(prompt, flags)
        except InputError as error:
            code = "context_length_exceeded" if isinstance(error, TooLongError) else "invalid_value"
            raise ApiError(400, str(error), self.input_name, code) from None


class CompletionRequest(WritingRequest):
    prompt: Annotated[list[str], Field(min_length=1)]
    max_tokens: AtLeastOne | None = 16
    suffix: str | None = None
    echo: bool = False
    logprobs: TopLogprobs | None = None

    input_name = "prompt"

    @field_validator("prompt", mode="before")
    @classmethod
    def _texts(cls, value: object) -> object:
        if isinstance(value, list) and any(isinstance(each, int | list) for each in value):
            raise ValueError("this server takes text, and no token ids")
        return _as_list(value)

    def inputs(self) -> list[str]:
        return self.prompt

    def settings(self) -> Json:
        infilling = {"suffix": self.suffix, "mode": "diffusion"} if self.suffix else {}
        logprobs = {} if self.logprobs is None else {"logprobs": True, "top_logprobs": self.logprobs}
        return {"max_new_tokens": self.max_tokens} | infilling | logprobs

    @model_validator(mode="after")
    def _scores_no_prompt(self) -> Self:
        if self.echo and self.logprobs is not None:
            raise ValueError("logprobs are of the new tokens alone, so they do not go with echo")
        return self


class Function(Body):
    name: str
    arguments: str = "{}"

    @field_validator("arguments")
    @classmethod
    def _an_object(cls, value: str) -> str:
        if not isinstance(json.loads(value or "{}"), dict):
            raise ValueError("it should be a JSON object, as text")
        return value


class ToolCall(Body):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message has tool_calls")
        if not (self.tool_calls or "content" in self.model_fields_set):
            raise ValueError("it needs content")
        return self

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, value: object) -> object:
        """Joins the parts of a message's content with newlines, as is done for training data."""
        if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
            return value
        for part in value:
            if part.get("type") != "text":
                raise ValueError(f"it has a part of the type {part.get('type')!r}, and the model reads only text")
            if not isinstance(part.get("text"), str):
                raise ValueError("a part lacks its text")
        return "\n".join(part["text"] for part in value)

    def turn(self) -> Turn:
        turn: Turn = self.model_dump(exclude_none=True) | ({"role": "system"} if self.role == "developer" else {})
        return turn | ({"tool_calls": list(map(call_in_a_turn, turn["tool_calls"]))} if self.tool_calls else {})


class NamedFunction(Body):
    type: Literal["function"]
    function: Function


class ChatRequest(WritingRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: AtLeastOne | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "required", "none"] | NamedFunction | None = None

    input_name = "messages"

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ. Give only one")
        return self

    def inputs(self) -> list[list[Turn]]:
        return [[message.turn() for message in self.messages]]

    def settings(self) -> Json:
        choice = self.tool_choice.function.name if isinstance(self.tool_choice, NamedFunction) else self.tool_choice
        settings = self.model_dump(include={"logprobs", "top_logprobs", "tools", "parallel_tool_calls"})
        return settings | {"max_new_tokens": self.max_completion_tokens or self.max_tokens, "tool_choice": choice}


class RouteRequest(Body):
    """The body of a /route request takes the flags of the route stage."""

    model: str | None = None
    query: Text | None = None
    queries: Annotated[list[Text], Field(min_length=1)] | None = None
    top_k: AtLeastOne = 5
    threshold: Share = 0.0
    method: Method = "combined"
    tfidf_weight: TfidfWeight | None = None
    wanted_precision: WantedPrecision | None = None

    @model_validator(mode="after")
    def _has_queries(self) -> Self:
        if (self.query is None) == (self.queries is None):
            raise ValueError("give either query or queries")
        if not all(map(plain_query, self.queries or [str(self.query)])):
            raise ValueError("a query is blank")
        if self.threshold and self.wanted_precision:
            raise ValueError("give either threshold or wanted_precision")
        return self

    def work(self) -> Routing:
        options = self.model_dump(exclude={"model", "query", "queries", "wanted_precision"})
        return Routing(queries=self.queries or [str(self.query)], options=options)
