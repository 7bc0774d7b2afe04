"""This module finds the run that a command refers to and its base model, and checks that their recipes match."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.flags import flag
from staticfire.config.storage import Json, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.engine.flags import TARGETS
from staticfire.migrations.reading import TODAY
from staticfire.models.base import TUNING_PREFIX, Base, base_folder, find_base, hub_reference, reopen_base
from staticfire.runs.folder import RunFolder, RunRecord
from staticfire.train.config import RunConfig
from staticfire.train.job import TrainingJob, WantedBase


def derived_name(job: TrainingJob, corpus: Corpus) -> str:
    """Names a run from its data and from the flags that the user gave, so that no default can change it."""
    config = job.config
    given = _given_recipe(job)
    if job.as_asked().task.shapes():  # another budget buys another model
        given |= config.model_dump(include={"budget", "hours"}, exclude_none=True)
    for role, model in job.models.items():  # the Hub's name and not its commit, so that a new commit starts no new run
        wanted = _asked_for(job)[role]
        is_pinned = wanted and "@" in wanted.name
        given[role] = [model.identity if is_pinned else model.identity.split("@")[0], model.pretrained]
    digest = json_sha256([config.stage, job.data.identity(corpus), given])
    return f"{config.stage.removeprefix('train_')}-{digest[:10]}"


def name_and_data(job: TrainingJob, workspace: Workspace, name_of: Callable[[Corpus], str]) -> tuple[str, Corpus]:
    """Prepares the data of a command that names no run, and derives the run's name from it."""
    if found := run_of_earlier_rules(job, workspace, name_of):
        return found
    corpus = job.data.prepare(workspace)
    return name_of(corpus), corpus


def run_of_earlier_rules(
    job: TrainingJob, workspace: Workspace, name_of: Callable[[Corpus], str]
) -> tuple[str, Corpus] | None:
    """Finds the run, and its data, that this command began under a release that read the same files differently."""
    records = [record for _, record in _records(workspace, "*") if record.reading_rules < TODAY.number]
    records = [record for record in records if record.stage == job.config.stage]
    if job.config.fresh or not records:
        return None
    for corpus in job.data.as_read_for(records, workspace):
        if (workspace.runs / (name := name_of(corpus))).is_dir():
            say(f"Run {name} keeps the tokens that an earlier release gave it. --fresh reads the data anew.")
            return name, corpus
    return None


def _records(workspace: Workspace, pattern: str) -> Iterator[tuple[str, RunRecord]]:
    for path in workspace.runs.glob(pattern):
        with contextlib.suppress(InputError):  # `runs` reports it
            if record := RunFolder(path).record():
                yield path.name, record


def require_same_recipe(asked: TrainingJob, name: str, record: RunRecord) -> None:
    """Raises if a given recipe flag differs from the run's. The data and the target are compared elsewhere."""
    config = asked.config
    if record.stage != config.stage:
        raise different_recipe(name, f"it is a {record.stage} run")
    stored = TrainingJob.resuming(config, record).config.recipe()
    differences = [
        f"{flag(field)} is {stored.get(field)} there and {value} here"
        for field, value in _given_recipe(asked).items()
        if field not in (*TARGETS, *(["lr"] if config.rollback else [])) and stored.get(field) != value
    ]
    if differences:
        raise different_recipe(name, "; ".join(differences))


def require_nothing_to_continue(asked: RunConfig) -> None:
    """Refuses --finish and --rollback in a command that matches no existing run."""
    if asked.finish or asked.rollback:
        which = f"there is no run {asked.run!r}" if asked.run else "no run has these flags. Name it with --run"
        raise InputError(f"{'--finish' if asked.finish else '--rollback'} continues a run, and {which}.")


def different_recipe(name: str, difference: str) -> InputError:
    return InputError(
        f"Run {name} has a different recipe: {difference}. Repeat its flags to resume it, name another "
        "--run, or set it aside with --fresh."
    )


def different_data(name: str, record: RunRecord) -> InputError:
    files = " and ".join(record.source[key] for key in ("task", "reward", "data", "mix") if key in record.source)
    return different_recipe(name, f"it read {files} as it was then, and this command gives other tokens or code")


def run_of_earlier_data(job: TrainingJob, new: RunRecord, workspace: Workspace) -> str | None:
    """Returns the newest run that the same command created when its data was different."""

    def source(record: RunRecord) -> Json:  # an upload keeps its name, in a folder that is named by its content
        return {key: Path(str(value)).name if workspace.rented else value for key, value in record.source.items()}

    given = _given_recipe(job) | {"vocab_size": new.config.get("vocab_size")}
    found = []
    for run, old in _records(workspace, f"{new.stage.removeprefix('train_')}-{'?' * 10}"):
        same_inputs = source(old) == source(new) and old.models == new.models
        same_flags = all(old.config.get(name) == value for name, value in given.items())
        if same_inputs and same_flags and old.data_fingerprint != new.data_fingerprint:
            found.append((old.id, run))
    return max(found)[1] if found else None


def _given_recipe(job: TrainingJob) -> Json:
    return {name: value for name, value in job.as_asked().config.given().items() if name in job.config.recipe()}


def base_wanted(job: TrainingJob) -> WantedBase | None:
    wanted = job.task.base_asked_for() or job.task.default_base()
    if wanted and wanted.pretrained and job.config.given().keys() & {"tokenizer", "vocab_size"}:
        raise InputError(f"The base {wanted.name} brings its own tokenizer. Drop --tokenizer and --vocab-size.")
    return wanted


def _asked_for(job: TrainingJob) -> dict[str, WantedBase | None]:
    return {"base": job.task.base_asked_for(), "teacher": job.task.teacher_asked_for()}


def with_base(job: TrainingJob, workspace: Workspace, only_to_price: bool = False) -> TrainingJob:
    """Finds the model that a new run starts from, and its teacher. `only_to_price` needs no torch."""
    if not job.teacher and (teacher := job.task.teacher_asked_for()):
        job = job.but(teacher=find_base(teacher.name, workspace))
    if job.base or not (wanted := base_wanted(job)):
        return job.but(base=job.task.adapted_base(job.base, None)) if job.base else job
    found = find_base(wanted.name, workspace, wanted.pretrained)
    if not found.pretrained:  # an architecture's tokenizer is only the default
        own = found.has_tokenizer and not job.task.brings_tokenizer()
        return job.but(base=dataclasses.replace(found, own_tokenizer=own))
    return job.but(base=job.task.adapted_base(found, None if only_to_price else workspace))


def with_pinned_base(asked: TrainingJob, name: str, record: RunRecord, workspace: Workspace) -> TrainingJob:
    """Returns the job that resumes the run. A Hub name without a revision means the commit that the run began with."""

    def pinned_model(role: str, wanted: WantedBase | None) -> Base | None:
        stored = record.models.get(role)
        if stored and stored["name"].startswith(TUNING_PREFIX) and not (workspace.data / stored["name"]).exists():
            wanted = wanted or WantedBase(stored["source"])
        if wanted:
            pinned = stored or {"identity": None, "source": "no model", "pretrained": None}
            repo, revision = (base_folder(wanted.name, workspace) is None and hub_reference(wanted.name)) or (
                None,
                None,
            )
            same_repo = repo and not revision and str(pinned["identity"]).startswith(f"hf:{repo}@")
            found = (
                None if same_repo else asked.models.get(role) or find_base(wanted.name, workspace, wanted.pretrained)
            )
            if wanted.pretrained != pinned["pretrained"] or (found and found.identity != pinned["identity"]):
                verb = "started" if role == "base" else "learnt"
                raise different_recipe(
                    name, f"it {verb} from {pinned['source']} as it was then, and not from {wanted.name}"
                )
            if found and not (workspace.data / pinned["name"]).exists():  # it may be in another place on this machine
                found = find_base(wanted.name, workspace, wanted.pretrained) if found.is_changed_copy else found
                if pinned["name"].startswith(TUNING_PREFIX):
                    found = asked.task.adapted_base(found, workspace)
                return dataclasses.replace(found, own_tokenizer=pinned["own_tokenizer"])
        return reopen_base(stored, workspace) if stored else None

    models = {role: pinned_model(role, wanted) for role, wanted in _asked_for(asked).items()}
    return TrainingJob.resuming(asked.config, record).but(**models)
