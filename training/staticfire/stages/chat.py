"""Talk with a model in the terminal."""

from typing import Self

from pydantic import model_validator

from staticfire.cloud.stage import Stage, register
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Text, build_config, flag
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.models.decoding.flags import DecodingFlags, Mode
from staticfire.serving.engine import warn_without_template
from staticfire.serving.terminal import Conversation, converse
from staticfire.train.inference import InferenceFlags


class Config(DecodingFlags, InferenceFlags):
    """Conversation."""

    system: Text | None = None
    """The system message."""
    mode: Mode | None = None  # type: ignore[assignment]
    """ar, diffusion or speculative. Without it: what the model was trained for."""
    max_new_tokens: Count | None = None
    """The most tokens of an answer. Without it: 1,024 or more, within the context."""

    @model_validator(mode="after")
    def _is_a_chat(self) -> Self:
        if given := [flag(name) for name in ("suffix", "chat") if name in self.given()]:
            raise ValueError(f"{given[0]} is for the generate stage. Drop it.")
        return self


class ChatResult(Result):
    stage: str = "chat"
    checkpoint: int | None = None
    messages: list[Json]
    finish_reasons: list[str]
    """These say why each answer ended."""
    logprobs: list[list[Json]] = []

    def lines(self) -> list[str]:
        return []  # they were shown as they came


def chat(config: Config, workspace: Workspace) -> ChatResult:
    config = config.pinned(workspace)
    if (found := config.finished(workspace)).routes:
        raise InputError(f"{config.run or config.model} is a router, which does not chat. Use route.")
    with config.computing() as placement:
        model = found.load(placement, workspace)
        flags = build_config(DecodingFlags, {"mode": model.default_mode} | config.given(DecodingFlags))
        conversation = Conversation(model, flags, config.system)
        warn_without_template(model)
        converse(conversation)
    used = config.model_dump(include={"checkpoint"}, exclude_none=True)
    used |= {"logprobs": conversation.logprobs} if flags.wants_logprobs else {}
    return ChatResult(messages=conversation.turns, finish_reasons=conversation.finish_reasons, **used)


STAGE = register(Stage(name="chat", about=__doc__, config=Config, run=chat, result=ChatResult, prints=True))
