"""Write text with a model."""

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from staticfire.cloud.stage import register
from staticfire.cloud.workflows import InferenceStage
from staticfire.config.console import counted, live_text, say
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Text
from staticfire.config.results import Record, Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.flags import DataFlags, Encoding
from staticfire.models.decoding.flags import DecodingFlags, FinishReason
from staticfire.train.inference import InferenceFlags

if TYPE_CHECKING:
    from staticfire.models.language_model import LanguageModel


class Config(DecodingFlags, InferenceFlags):
    """Prompts."""

    prompt: str | None = None
    """The text to continue, or the message to answer. Without it: nothing."""
    prompts: Text | None = None
    """Instead, a file with a prompt on each line, or in each row. Each takes the next seed."""
    text_field: Text | None = None
    """The column of that file that holds the prompt. Without it: prompt, text or instruction."""
    encoding: Encoding | None = None
    """The encoding of that file, if it is neither UTF-8 nor marked by a byte-order mark."""
    batch: Annotated[Count, Field(le=4096)] | None = None
    """Prompts to answer at once. It changes no text, beyond near ties. Without it: 16, or on CUDA as many as fit."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.prompt is not None and self.prompts:
            raise ValueError("Give --prompt or --prompts, and not both.")
        return self

    def texts(self) -> list[tuple[str, str]]:
        """Returns the prompts as pairs of a place in the file and a text."""
        from staticfire.data.readers.sources import read_prompts

        if not self.prompts:
            return [("", self.prompt or "")]
        flags = DataFlags(data=self.prompts, text_field=self.text_field, encoding=self.encoding)
        return read_prompts(flags, ["prompt", "text", "instruction"])

    def check_inputs(self) -> None:
        self.texts()


class Generated(Record):
    prompt: str
    text: str
    completion: str
    finish_reason: FinishReason
    new_tokens: int
    forward_passes: int
    seconds: float


class GenerateResult(Result):
    """The texts of several prompts are joined by blank lines, and `generations` has each by itself."""

    stage: str = "generate"
    checkpoint: int | None = None
    mode: str
    text: str
    completion: str
    new_tokens: int
    forward_passes: int
    seconds: float
    tokens_per_pass: float
    tokens_per_second: float
    finish_reason: FinishReason
    """It is `length` if any text was cut."""
    cut: int
    """This counts the texts that a length limit cut off."""
    generations: list[Generated]

    def lines(self) -> list[str]:
        if len(self.generations) == 1:
            return [self.text]
        return [
            ("" if each.text.startswith(each.prompt) else f"> {each.prompt}\n") + f"{each.text}\n"
            for each in self.generations
        ]


def check_model(config: Config, workspace: Workspace) -> Json:
    """Refuses what the model cannot serve, without loading its weights. Returns the flags for `generate`."""
    found = config.finished(workspace)
    _require_served(config, found.load("meta", workspace), config.texts())
    return config.flags_for(found)


def generate(config: Config, workspace: Workspace) -> GenerateResult:
    prompts = config.texts()
    config = config.pinned(workspace)
    found = config.finished(workspace)
    texts = [prompt for _, prompt in prompts]
    with config.computing() as placement:
        model = found.load(placement, workspace)
        _require_served(config, model, prompts)
        with live_text() as show:
            written = model.generate_many(texts, show, config.batch, **config.given(DecodingFlags))
    done = [Generated(prompt=prompt, **each.facts()) for prompt, each in zip(texts, written, strict=True)]
    tokens = sum(each.new_tokens for each in done)
    passes = sum(each.forward_passes for each in done)
    seconds = sum(each.seconds for each in done)
    say(f"{counted(tokens, 'new token')} in {counted(passes, 'forward pass')}, at {tokens / seconds:,.1f} tokens/s.")
    if cut := sum(each.finish_reason == "length" for each in done):
        say(f"{cut:,} of {counted(len(done), 'text')} ended at the limit, which --max-new-tokens sets.")
    return GenerateResult(
        finish_reason="length" if cut else "stop",
        cut=cut,
        **config.model_dump(include={"checkpoint"}, exclude_none=True),
        mode=config.mode,
        text="\n\n".join(each.text for each in done),
        completion="\n\n".join(each.completion for each in done),
        new_tokens=tokens,
        forward_passes=passes,
        seconds=seconds,
        tokens_per_pass=tokens / passes,
        tokens_per_second=tokens / seconds,
        generations=done,
    )


def _require_served(config: Config, model: "LanguageModel", prompts: list[tuple[str, str]]) -> None:
    model.require_served(config)
    for where, prompt in prompts:
        try:
            model.checked(prompt, config)
        except InputError as error:
            raise InputError(f"{where}: {error}" if where else str(error)) from None


STAGE = register(
    InferenceStage(
        name="generate", about=__doc__, config=Config, run=generate, result=GenerateResult, prepare=check_model
    )
)
