"""Write text with a model."""

import contextlib
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from staticfire.cloud.billing import use_live_rates
from staticfire.cloud.calls import Answer, Backend
from staticfire.cloud.launch import DEFAULT_INFERENCE_GPU, DEFAULT_INFERENCE_USD, inference_seconds
from staticfire.cloud.stage import register
from staticfire.cloud.workflows import InferenceStage, explain_local_price
from staticfire.config.console import counted, live_text, say, warn
from staticfire.config.errors import InputError, RunError
from staticfire.config.flags import Count, Text
from staticfire.config.results import Record, Result
from staticfire.config.storage import Json, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.costs.answering import AnsweringWork, answering_plans
from staticfire.costs.prices import Prices
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.data.flags import DataFlags, Encoding
from staticfire.data.prepare import is_path
from staticfire.data.readers.folders import split_glob
from staticfire.features.answering.output import deliver, require_writable, write_rows
from staticfire.features.answering.parts import Answering, OutOfTime, Parts, request_for, survey
from staticfire.features.answering.questions import Question, open_questions, read_questions
from staticfire.features.answering.results import FileResult, GenerateDryRun
from staticfire.models.decoding.flags import MOST_CUDA_SLOTS, DecodingFlags, FinishReason, most_slots
from staticfire.models.saved import cached_values, runs_on_this_cpu
from staticfire.train.inference import InferenceFlags

if TYPE_CHECKING:
    from staticfire.models.language_model import LanguageModel, Request

_TRIED_PROMPTS = 8


class Config(DecodingFlags, InferenceFlags):
    """Prompts."""

    prompt: str | None = None
    """The text to continue, or the message to answer. Without it: nothing."""
    prompts: Text | None = None
    """Instead, a file, a folder or hf:OWNER/NAME with a prompt in each line or row. Each takes the next seed."""
    out: Text | None = None
    """Write each row with its completion and finish_reason to this .jsonl, .json, .csv, .tsv or .parquet file."""
    replace: bool = False
    """Replace an --out that has other content."""
    dry_run: bool = False
    """Check every prompt, answer a few on this CPU, and estimate the time and the price on each GPU."""
    text_field: Text | None = None
    """The column that holds the prompt, or several joined by +. Without it: prompt, messages, text or the like."""
    encoding: Encoding | None = None
    """The encoding of that file, if it is neither UTF-8 nor marked by a byte-order mark."""
    subset: Text | None = None
    """The configuration of an hf: data set."""
    split: Text | None = None
    """The split of an hf: data set or of a folder. Without it: train."""
    limit: Count | None = None
    """Answer only this many rows."""
    batch: Annotated[Count, Field(le=4096)] | None = None
    """Prompts to answer at once. It changes no text, beyond near ties. Without it: 16, or on CUDA as many as fit."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.prompt is not None and self.prompts:
            raise ValueError("Give --prompt or --prompts, and not both.")
        if self.out and not self.prompts:
            raise ValueError("--out writes the rows of --prompts with their answers. Give that too.")
        return self

    def data_flags(self) -> DataFlags:
        return DataFlags(data=str(self.prompts), **self.given(DataFlags))

    def decoding_flags(self) -> DecodingFlags:
        return DecodingFlags(**self.given(DecodingFlags))

    def check_inputs(self) -> None:
        _require_out(self, Workspace())
        if self.prompts and is_path(self.prompts):
            deque(_questions(self), maxlen=0)


def _questions(config: Config) -> Iterator[Question]:
    if not config.prompts:
        return iter([Question("", config.prompt or "", {})])
    return read_questions(open_questions(flags := config.data_flags()), flags)


def _require_out(config: Config, workspace: Workspace) -> None:
    if not config.out:
        return
    out = Path(config.out).expanduser()
    if config.prompts and is_path(config.prompts):
        source = split_glob(config.prompts)[0].resolve()
        if source in (out.resolve(), *out.resolve().parents):
            raise InputError(f"--out {out} is among the --prompts, so it would be read as those. Name another place.")
    require_writable(out, config.replace, workspace)


class Generated(Record):
    prompt: str
    text: str
    completion: str
    finish_reason: FinishReason
    new_tokens: int
    forward_passes: int
    seconds: float
    tool_calls: list[Json] = []
    logprobs: list[Json] | None = None

    def shown(self) -> str:
        calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in self.tool_calls]
        return "\n".join([*filter(None, [self.text]), *calls])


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
            return [self.generations[0].shown()]
        return [
            ("" if each.text.startswith(each.prompt) else f"> {each.prompt}\n") + f"{each.shown()}\n"
            for each in self.generations
        ]


def check_model(config: Config, workspace: Workspace) -> Json:
    """Refuses what the model cannot serve, without loading its weights. Returns the flags for `generate`."""
    found = config.finished(workspace)
    if not config.out:
        _requests(config, found.load("meta", workspace))
    return config.flags_for(found)


def generate(config: Config, workspace: Workspace) -> GenerateResult | FileResult | GenerateDryRun:
    _require_out(config, workspace)
    config = config.pinned(workspace)
    if config.dry_run:
        return _try_and_price(config, workspace)
    return _answer_file(config, workspace) if config.out else _answer(config, workspace)


def _requests(config: Config, model: "LanguageModel") -> list[tuple[str, "Request"]]:
    flags = config.decoding_flags()
    model.require_served(flags)
    questions = (each for each in _questions(config) if each.prompt is not None)
    return [(each.text, request_for(model, each, flags, at)) for at, each in enumerate(questions)]


def _answer(config: Config, workspace: Workspace) -> GenerateResult:
    config.check_inputs()
    found = config.finished(workspace)
    with config.computing() as placement:
        model = found.load(placement, workspace)
        texts, requests = zip(*_requests(config, model), strict=True)
        with live_text() as show:
            written = model.generate_each(requests, show, config.batch)
    done = [Generated(prompt=prompt, **each.facts()) for prompt, each in zip(texts, written, strict=True)]
    tokens = sum(each.new_tokens for each in done)
    passes = sum(each.forward_passes for each in done)
    seconds = sum(each.seconds for each in done)
    say(f"{counted(tokens, 'new token')} in {counted(passes, 'forward pass')}, at {tokens / seconds:,.1f} tokens/s.")
    if cut := sum(each.finish_reason == "length" for each in done):
        say(f"{cut:,} of {counted(len(done), 'text')} ended at the limit, which --max-new-tokens sets.")
    return GenerateResult(
        finish_reason="length" if cut else done[-1].finish_reason,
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


def _answer_file(config: Config, workspace: Workspace, only_if_done: bool = False) -> FileResult:
    """Answers the rows that no earlier command has, and writes the file. With `only_if_done` it answers none."""
    found = config.finished(workspace)
    data = config.data_flags()
    flags = config.decoding_flags()
    source = open_questions(data)
    reading = data.model_dump(include={"text_field", "encoding", "limit"})
    reading |= config.model_dump(include={"precision"}, exclude_none=True)
    key = json_sha256([found.base.identity, source.fingerprint(), reading, flags.model_dump()])[:12]
    with Parts.claimed(key, workspace) as parts:
        rows = parts.counts(lambda: survey(found.load("meta", workspace), read_questions(source, data), flags))["rows"]
        job = Answering(parts, rows, parts.rows_done(), _deadline(config, workspace))
        if job.done < rows and not only_if_done:
            if job.done:
                say(f"Resuming after {counted(job.done, 'row')}.")
            with contextlib.suppress(OutOfTime), config.computing() as placement:
                slots = config.batch or most_slots(placement.device.type)
                job.run(found.load(placement, workspace), read_questions(source, data), flags, config.batch, slots)
        facts: Json = {"rows": rows, "rows_done": job.done, "cut": parts.finish_reasons()["length"]}
        facts |= {"new_tokens": job.new_tokens, "seconds": round(job.seconds, 1)}
        facts |= config.model_dump(include={"checkpoint"}, exclude_none=True)
        if job.done < rows:
            message = "It has reached --max-usd. The same command goes on from there."
            return FileResult(status="paused", reason="max_usd", message=message, **facts)
        write_rows(parts.lines, out := Path(str(config.out)).expanduser(), workspace)
        parts.retire()
    return FileResult(out=str(out), **facts)


def _deadline(config: Config, workspace: Workspace) -> float | None:
    if workspace.deadline or not config.max_usd:
        return workspace.deadline
    explain_local_price(config.gpu, config.max_usd)
    return time.time() + inference_seconds(config.given()) if config.gpu else None


def _try_and_price(config: Config, workspace: Workspace) -> GenerateDryRun:
    use_live_rates()
    found = config.finished(workspace)
    flags = config.decoding_flags()
    counts = survey(found.load("meta", workspace), _questions(config), flags)
    new_tokens = counts["most_new_tokens"]
    samples = []
    if runs_on_this_cpu(found.base):
        places = set(evenly_spaced(counts["prompts"], _TRIED_PROMPTS))
        asked = (each for each in _questions(config) if each.prompt is not None)
        tried = [each for at, each in enumerate(asked) if at in places]
        say(f"Answering {counted(len(tried), 'prompt')} on the CPU.")
        model = found.load("cpu", workspace)
        answers = model.generate_each([request_for(model, each, flags, at) for at, each in enumerate(tried)])
        samples = [
            {"prompt": one.text, "completion": other.completion} for one, other in zip(tried, answers, strict=True)
        ]
        new_tokens = round(counts["prompts"] * statistics.mean(each.new_tokens for each in answers))
    work = AnsweringWork(
        parameters=found.family.parameters(found.base),
        cached_values=cached_values(found.base),
        prompts=counts["prompts"],
        prompt_tokens=counts["prompt_tokens"],
        new_tokens=new_tokens,
        slots=config.batch or MOST_CUDA_SLOTS,
    )
    prices = Prices.load()
    gpu = config.gpu or DEFAULT_INFERENCE_GPU
    plans = answering_plans(work, prices, gpu)
    cap = config.max_usd or DEFAULT_INFERENCE_USD
    if any(each.gpu == gpu and each.usd and each.usd[1] > cap for each in plans):
        warn(f"On {gpu} it may reach the cap of {cap:g} USD. Raise --max-usd, or repeat the command to go on.")
    facts = {"rows": counts["rows"], "prompt_tokens": counts["prompt_tokens"], "new_tokens": new_tokens}
    return GenerateDryRun(dry_run=True, samples=samples, gpu=gpu, plans=plans, prices_date=prices.date, usd=0, **facts)


class _GenerateStage(InferenceStage[GenerateResult | FileResult | GenerateDryRun]):
    """On Modal the file is written to the data volume, from where the laptop fetches it."""

    def read(self, result: Result) -> Result:
        return FileResult.model_validate(result.as_json()) if "rows_done" in result.as_json() else super().read(result)

    def launch_flags(self, config: Config, backend: Backend) -> Json:
        flags = super().launch_flags(config, backend)
        if not config.out:
            return flags
        folder = f"output-{json_sha256({name: flags[name] for name in flags.keys() - {'gpu', 'max_usd', 'out'}})[:12]}"
        return flags | {"out": str(backend.home / "data" / folder / Path(config.out).name), "replace": True}

    def on_cpu(self, config: Config, workspace: Workspace) -> Answer:
        prepared = super().on_cpu(config, workspace)
        if config.out and (result := _answer_file(Config(**prepared.flags), workspace, only_if_done=True)).out:
            return Answer(result=result)
        return prepared

    def conclude(self, config: Config, result: Result, backend: Backend) -> Result:
        if not (config.out and (remote := result.as_json().get("out"))):
            return result
        with tempfile.TemporaryDirectory() as scratch:
            path = PurePosixPath(remote).relative_to(backend.home / "data")
            if not backend.data.fetch(str(path), fetched := Path(scratch, path.name)):
                raise RunError(f"{remote} has gone from the volume. Repeat the command.")
            _require_out(config, Workspace())
            deliver(fetched, out := Path(config.out).expanduser(), Workspace())
        return result.but(out=str(out))


STAGE = register(
    _GenerateStage(
        name="generate", about=__doc__, config=Config, run=generate, result=GenerateResult, prepare=check_model
    )
)
