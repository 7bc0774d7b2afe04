"""--dry-run tests a training job on this CPU, shows its rows as the model will see them, and estimates its price."""

import dataclasses
import functools
import itertools
import tempfile
import textwrap
from pathlib import Path

from staticfire.config.console import counted, hushed, say, warn
from staticfire.config.errors import InputError, RunError
from staticfire.config.flags import build_config, flag
from staticfire.config.results import Record, Result
from staticfire.config.storage import Json, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.costs.plan import Plan, plan_table
from staticfire.costs.preparing import Preparation
from staticfire.costs.prices import Host, Prices
from staticfire.data.chat.sizes import PAIRS
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import StoredExamples
from staticfire.data.preview import READ_SECONDS, Preview
from staticfire.engine.flags import RunFlags
from staticfire.engine.workload import Memory, Workload
from staticfire.models.base import ADAPTER_CONFIG, require_weights
from staticfire.models.saved import family_of, stage_base
from staticfire.runs.folder import RunFolder
from staticfire.runs.hub_store import HubStore, require_publishable
from staticfire.train.attempt import train_run
from staticfire.train.budget import SURVEY_SECONDS, Market, fitted, has_choices
from staticfire.train.config import RunConfig
from staticfire.train.identity import derived_name, different_data, run_of_earlier_rules, with_base, with_pinned_base
from staticfire.train.job import TrainingJob, Trial
from staticfire.train.preparation import prepare_job
from staticfire.train.quote import Progress, best_gpu, disk_warnings, quote_job, resolve
from staticfire.train.trackers import require_trackers

OPEN_MARK = "⟦"
CLOSE_MARK = "⟧"
_LONGEST_STRETCH = 400


def marked_rows(corpus: Corpus, seq_len: int, count: int = 2) -> list[str]:
    """Returns the first training row and the longest one as text, with marks around the tokens that the loss scores.

    Of preference pairs, it gives both rows of the first.
    """
    examples = StoredExamples(corpus, "train")
    sizes = corpus.example_sizes("train")
    tokenizer = corpus.tokenizer()
    rows = []
    kept = sizes.kept(seq_len)
    longest = kept[sizes.lengths[kept].clip(max=seq_len).argmax()]
    titles = dict.fromkeys(list(dict.fromkeys([kept[0], longest, *kept[:count]]))[:count], "")
    if corpus.examples == PAIRS:
        titles = {kept[0]: "Chosen, which becomes more likely:\n", kept[1]: "Rejected, which becomes less likely:\n"}
    for index, title in titles.items():
        ids = examples.ids(index, seq_len).tolist()
        scored = examples.scored(index, seq_len).tolist()
        text = title
        end = 0
        before = ""
        for is_scored, stretch in itertools.groupby(scored):
            # Decoded with what precedes it, because some tokenizers drop a leading space.
            so_far = tokenizer.decode(ids[: (end := end + len(list(stretch)))], skip_special_tokens=False)
            part = _shortened(so_far[len(before) :])
            before = so_far
            text += f"{OPEN_MARK}{part}{CLOSE_MARK}" if is_scored else part
        rows.append(text + (f" [cut at {seq_len:,} tokens]" if sizes.lengths[index] > seq_len else ""))
    return rows


def _shortened(text: str) -> str:
    if len(text) <= 2 * _LONGEST_STRETCH:
        return text
    return f"{text[:_LONGEST_STRETCH]}[{len(text) - 2 * _LONGEST_STRETCH:,} more characters]{text[-_LONGEST_STRETCH:]}"


_STEPS = 4
_LARGEST_STEP_FLOPS = 50e9
_MOST_PARAMETERS = 20e6
_MOST_PRETRAINED_PARAMETERS = 200e6


class Resumes(Record):
    run: str
    step: int


class DryRun(Result):
    """This result says what a dry run checked, and what the job would take on each GPU."""

    resumes: Resumes | None
    parameters: int
    flops_per_token: int
    steps: int | None
    tokens: int | None
    unit: str = "token"
    usd: float
    data: Json
    gpu: str
    """A launch would use this GPU. `memory` and `host` are for it."""
    memory: Memory
    host: Host | None = None
    checkpoint_bytes: int
    prices_date: str
    preparation_usd: float = 0.0
    preparation: Preparation | None = None
    rows: list[str] = []
    """For conversations, these are two rows as the model sees them, with marks around the scored tokens."""
    trial: str = ""
    samples: dict[str, str] = {}
    """These come from a stage that tries the real model, which also fills in `metrics`."""
    plans: list[Plan]
    shrunk: list[str]
    unproven: list[str]
    warnings: list[str]

    def lines(self) -> list[str]:
        shrunk = f"Shrunk for that: {', '.join(self.shrunk)}." if self.shrunk else "Nothing was shrunk."
        target = "set by --hours"
        if self.steps and self.tokens:
            target = f"{counted(self.tokens, self.unit)} in {counted(self.steps, 'step')}"
        resumes = f" It resumes {self.resumes.run} from step {self.resumes.step:,}." if self.resumes else ""
        memory = {name: f"{size / 2**30:.2f}" for name, size in dataclasses.asdict(self.memory).items()}
        peak = memory.pop("peak")
        paragraphs = [
            f"Proved on this CPU: read the data, trained, saved, resumed, evaluated and loaded the model. {shrunk}",
            f"Not proved: {'; '.join(self.unproven)}.",
            "",
            f"{self.parameters:,} parameters, {self.flops_per_token / 1e6:,.1f} MFLOPs per {self.unit}. "
            f"Target: {target}.{resumes}",
            f"Peak memory on {self.gpu}: {peak} GiB ({', '.join(f'{k} {v}' for k, v in memory.items())}).",
            *([f"Each machine asks for {self.host}, and is held to that."] if self.host else []),
            "",
        ]
        shown = [textwrap.indent(row, "  | ", lambda _: True) + "\n" for row in self.rows]
        return [
            *([f"The model learns what stands between {OPEN_MARK} and {CLOSE_MARK}:\n"] if shown else []),
            *shown,
            *(f"{title}:\n{textwrap.indent(text, '  | ', lambda _: True)}\n" for title, text in self.samples.items()),
            *([textwrap.fill(self.trial, 110) + "\n"] if self.trial else []),
            *(textwrap.fill(text, 110, break_on_hyphens=False) for text in paragraphs),
            *plan_table(self.plans, self.unit),
            f"Prices of {self.prices_date}, with CPU, memory and start-up.",
            *([self.preparation.line()] if self.preparation else []),
            "",
            *(f"{plan.gpu}: {plan.command}" for plan in self.plans if plan.command),
        ]


def prove_and_price(config: RunConfig, workspace: Workspace) -> DryRun:
    asked = TrainingJob.of(config).task.checked()
    Prices.load(config.prices)
    workspace.require_writable()
    require_trackers(config)
    require_repos(config)
    with tempfile.TemporaryDirectory(prefix="staticfire-") as folder:
        progress = _progress(config, config.run, workspace)
        if not progress:
            asked = _with_choices(with_base(asked, workspace), workspace)
            name_of = functools.partial(derived_name, asked)
            if not config.run and (old := run_of_earlier_rules(asked, workspace, name_of)):
                asked = asked.as_asked()
                progress = _progress(config, old[0], workspace)
        started = with_pinned_base(asked, progress.name, progress.record, workspace) if progress else asked
        for model in started.models.values():
            require_weights(model)
        data = started.data.preview(workspace, READ_SECONDS, Path(folder, "data"))
        corpus = data.sample
        assert corpus
        say(data.note)
        if data.whole and not (config.run or progress):
            progress = _progress(config, derived_name(asked, corpus), workspace)
            asked = asked.as_asked() if progress else asked
        if data.whole and progress and progress.record.data_fingerprint != corpus.fingerprint:
            raise different_data(progress.name, progress.record)
        job = resolve(asked, data, progress).but(**started.models)
        job.task.require_buildable()
        # The formula's quote comes first, because it refuses a model that is too large even to trace.
        with hushed():
            quote_job(asked, job, data, progress, workspace).chosen()

        workload = _traced(job, corpus) if job.task.can_trace() else job.task.workload()
        quote = quote_job(asked, job, data, progress, workspace, workload)
        plan = quote.chosen()
        tried = job.task.trial(corpus, workspace)
        shrunk = _rehearse(job, corpus, workspace, Workspace(Path(folder) / "rehearsal"))
        rows = marked_rows(corpus, workload.seq_len) if data.sizes is not None and not tried else []

    trial = tried or Trial()
    warnings = quote.warnings_for(plan) + disk_warnings(quote, workspace) + trial.warnings
    for warning in warnings:
        warn(warning)
    return DryRun(
        dry_run=True,
        resumes=Resumes(run=progress.name, step=progress.step) if progress else None,
        parameters=workload.parameters,
        flops_per_token=round(workload.flops_per_token),
        steps=quote.steps,
        tokens=quote.steps and quote.steps * workload.tokens_per_step,
        unit=data.unit,
        usd=0.0,
        data=data.facts(),
        gpu=plan.gpu,
        memory=plan.memory,
        host=plan.host,
        checkpoint_bytes=workload.checkpoint_bytes,
        prices_date=quote.prices.date,
        preparation_usd=quote.preparation.usd,
        preparation=quote.preparation,
        rows=rows,
        trial=trial.note,
        samples=trial.samples,
        metrics=trial.figures,
        plans=quote.plans,
        shrunk=shrunk,
        unproven=_unproven(job, data, shrunk) + trial.unproven,
        warnings=warnings,
    )


def rehearse_run(config: RunConfig, workspace: Workspace, name: str) -> list[str]:
    """Trains a run of this name in small form, for a later step to use. Returns what was shrunk for that."""
    asked = _with_choices(with_base(TrainingJob.of(config).task.checked(), workspace), workspace)
    data = asked.data.preview(workspace, READ_SECONDS, workspace.cache / "samples" / name)
    assert data.sample
    job = resolve(asked, data, None).but(**asked.models)
    job.task.require_buildable()
    return _rehearse(job, data.sample, workspace, workspace, name)


def require_repos(config: RunConfig) -> None:
    """Refuses a Hub repo that the run could not write, without creating it."""
    if config.hf_repo:
        HubStore(config.hf_repo, "").require_writable(create=False)
    if config.publish:
        require_publishable(config.publish, config.run, config.replace, create=False)


def _with_choices(asked: TrainingJob, workspace: Workspace) -> TrainingJob:
    """Adds the GPU, the shape and the batch that a launch would choose. The vocabulary goes with the shape."""
    if not has_choices(asked):
        return asked
    data = asked.data.preview(workspace, SURVEY_SECONDS)
    asked = asked.with_flags(gpu=best_gpu(asked.config, workspace, data))
    return fitted(asked, data, Market.on_modal(Prices.load(asked.config.prices), workspace))


def _traced(job: TrainingJob, corpus: Corpus) -> Workload:
    from staticfire.models.tracing import traced_workload

    say("Building the full-size model on fake tensors.")
    hollow = job.but(base=job.base and dataclasses.replace(job.base, pretrained=False))
    return traced_workload(lambda: hollow.task.build(corpus), job.task.workload())


def _progress(asked: RunConfig, name: str | None, workspace: Workspace) -> Progress | None:
    run = RunFolder(workspace.runs / str(name))
    if not name or asked.fresh or not (record := run.record()):
        return None
    return Progress(name, record, run.checkpoints.newest_step(), Ledger.read(run.path))


def _rehearse(
    job: TrainingJob, corpus: Corpus, home: Workspace, workspace: Workspace, name: str | None = None
) -> list[str]:
    """Runs the real stage: train, pause, save, resume, evaluate and load. Returns what was shrunk for that."""
    config = job.config
    recipe = config.recipe()
    workload = job.task.workload()
    slow = workload.flops_per_token * workload.tokens_per_step > _LARGEST_STEP_FLOPS
    small = job.task.shrunk() if slow or workload.parameters > _MOST_PARAMETERS else {}
    if name:  # the next step's rows have to fit the model's context
        small.pop("seq_len", None)
    shrunk = [f"{flag(key)} {recipe[key]} to {value}" for key, value in small.items() if value != recipe[key]]
    name = name or "dry-run"
    own = workspace.cache / "miniatures" / name
    workspace.data.mkdir(parents=True, exist_ok=True)
    (workspace.data / (sample := f"sample-{json_sha256(name)[:12]}")).symlink_to(corpus.folder.absolute())
    base = job.base
    if base and workload.parameters > (_MOST_PRETRAINED_PARAMETERS if base.pretrained else _MOST_PARAMETERS):
        from staticfire.models.miniature import miniature

        base = miniature(base, own / "miniature", corpus.vocabulary())
        shrunk.append("the model to a small one of its architecture, with random weights")
    elif base and (base.folder / ADAPTER_CONFIG).exists():  # its own base is in the real workspace
        base = stage_base(base, workspace, home)
    teacher = job.teacher
    if teacher and family_of(teacher).parameters(teacher) > _MOST_PRETRAINED_PARAMETERS:
        from staticfire.models.miniature import miniature

        teacher = miniature(teacher, own / "teacher", teacher.vocabulary)
        shrunk.append("the teacher to a small model of its architecture, with random weights")
    elif teacher and (teacher.folder / ADAPTER_CONFIG).exists():
        teacher = stage_base(teacher, workspace, home)
    say(f"Training {_STEPS} steps on the CPU, with a pause and a resume.")

    flags = recipe | small | {"data": sample, "steps": _STEPS, "tokens": None, "epochs": None, "run": name}
    flags |= {"device": "cpu", "log_every": 1, "eval_tokens": 256 if base else 2048}
    flags |= {key: value for key, value in config.given(config.run_flags).items() if key not in RunFlags.model_fields}
    rehearsal = TrainingJob.of(build_config(type(config), flags)).but(base=base, teacher=teacher)
    with hushed():
        for deadline, expected in ((1.0, "paused"), (None, "finished")):
            workspace.deadline = deadline  # one that has passed pauses the run after its first step
            result = train_run(prepare_job(rehearsal, workspace).config, workspace)
            if result.status == "interrupted":
                raise KeyboardInterrupt(result.reason)
            if result.status != expected:
                kind = InputError if result.reason == "diverged" else RunError
                cause = f"The loss is not finite after a few steps. Lower --lr from {config.lr:g}, or drop it."
                raise kind(f"The dry run failed. {cause if kind is InputError else result.error}")
    job.task.require_stable(result.metrics, corpus)
    job.task.load_model(Path(str(result.model)))
    return shrunk


def _unproven(job: TrainingJob, data: Preview, shrunk: list[str]) -> list[str]:
    unproven = ["the GPU's kernels, precision, speed and memory", "that the loss stays stable over the whole run"]
    if shrunk:
        unproven.append(
            f"the full-size model's arithmetic{', which ran on shapes alone' if job.task.can_trace() else ''}"
        )
    if not data.all_checked:
        unproven.append("the data beyond what was read")
    unproven += [f"uploads to {repo}" for repo in (job.config.hf_repo, job.config.publish) if repo]
    return unproven
