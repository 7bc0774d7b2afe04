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
from staticfire.models.decoding.flags import DecodingFlags, Mode
from staticfire.serving.engine import ApiError, Routing, Writing
from staticfire.serving.text import TextStream

if TYPE_CHECKING:
    from staticfire.models.language_model import LanguageModel

AtLeastOne = Annotated[int, Field(ge=1)]

_WITHOUT_EFFECT = {
    *("user", "safety_identifier", "metadata", "service_tier", "parallel_tool_calls", "include_obfuscation"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "verbosity", "prediction"),
}
_NEUTRAL: dict[str, list[Any]] = {
    **{name: [0] for name in ("frequency_penalty", "presence_penalty", "top_logprobs", "min_p", "store")},
    **{name: [1] for name in ("best_of", "repetition_penalty")},
    **{name: [[]] for name in ("tools", "functions", "tool_calls", "annotations")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    **{"logit_bias": [{}], "response_format": [{"type": "text"}], "modalities": [["text"]]},
}
"""These unsupported parameters are accepted at values that change nothing, which many clients send by default."""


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


class WritingRequest(Body):
    """Holds the parameters that completions and chat completions share. The defaults are OpenAI's."""

    model: str | None = None
    max_tokens: AtLeastOne | None = None
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Share = 1.0
    seed: int | None = None
    n: AtLeastOne = 1
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are not OpenAI's. They work as in the generate stage.
    top_k: AtLeastOne | None = None
    mode: Mode | None = None
    diffusion_steps: AtLeastOne | None = None
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None

    input_name: ClassVar[str]
    _one_or_several = field_validator("stop", mode="before")(_as_list)

    def inputs(self) -> list[str] | list[list[Turn]]:
        raise NotImplementedError

    def settings(self) -> Json:
        """Returns the decoding flags that differ between the kinds of request."""
        raise NotImplementedError

    def works(self, model: "LanguageModel", default_mode: str) -> list[Writing]:
        """Returns the engine's work for each choice: `n` for each input, with consecutive seeds."""
        seed = random.getrandbits(62) if self.seed is None else self.seed
        works = list[Writing]()
        settings = {"mode": default_mode, "max_new_tokens": None} | self.settings()
        settings |= self.model_dump(include={"temperature", "mode", "diffusion_steps", "threshold"}, exclude_none=True)
        settings |= {"top_k": self.top_k if self.top_p else 1, "top_p": self.top_p if 0 < self.top_p < 1 else None}
        try:
            asked = build_config(DecodingFlags, settings | {"max_new_tokens": None, "chat": False})
            model.require_served(asked)
        except InputError as error:
            raise ApiError(400, str(error), "suffix" if settings.get("suffix") else "mode", "invalid_value") from None
        for prompt in self.inputs():
            context, suffix = self._tokens(model, prompt, asked)
            room = model.longest_context(asked)[0] + 1 - len(context) - len(suffix)
            count = min(settings["max_new_tokens"] or room, room)
            for number in range(self.n):
                flags = asked.model_copy(update={"max_new_tokens": count, "seed": (seed + number) % 2**63})
                text = TextStream(model.vocabulary, self.stop, context[-4:] if isinstance(prompt, str) else ())
                works.append(Writing(choice=len(works), context=context, suffix=suffix, flags=flags, text=text))
        return works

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
        return {"max_new_tokens": self.max_tokens} | infilling


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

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
        return self.model_dump(exclude_none=True) | ({"role": "system"} if self.role == "developer" else {})


class ChatRequest(WritingRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: AtLeastOne | None = None

    input_name = "messages"

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ. Give only one")
        return self

    def inputs(self) -> list[list[Turn]]:
        return [[message.turn() for message in self.messages]]

    def settings(self) -> Json:
        return {"max_new_tokens": self.max_completion_tokens or self.max_tokens}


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
