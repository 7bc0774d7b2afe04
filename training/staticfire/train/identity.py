"""Which run a command means, which model that run starts from, and whether the command's recipe is the run's."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.flags import flag
from staticfire.config.storage import Json, json_sha256
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.heads import READING_RULES
from staticfire.engine.flags import TARGETS
from staticfire.models.base import Base, base_folder, find_base, hub_reference, reopen_base
from staticfire.runs.folder import RunFolder, RunRecord
from staticfire.train.config import RunConfig

C = TypeVar("C", bound=RunConfig)


def derived_name(config: RunConfig, corpus: Corpus) -> str:
    """Names a run from its data and from the flags that the user gave, so that no default can change it."""
    given = _given_recipe(config)
    if config.as_asked().shapes():  # another budget buys another model
        given |= config.model_dump(include={"budget", "hours"}, exclude_none=True)
    if start := config.start:  # the Hub's name and not its commit, so that a new commit starts no new run
        asked = config.start_asked_for()
        given["base"] = [
            start.identity if asked and "@" in asked[0] else start.identity.split("@")[0],
            start.pretrained,
        ]
    return (
        f"{config.stage.removeprefix('train_')}-{json_sha256([config.stage, config.data_identity(corpus), given])[:10]}"
    )


def name_and_data(config: RunConfig, workspace: Workspace, name_of: Callable[[Corpus], str]) -> tuple[str, Corpus]:
    """For a command that names no run."""
    if found := run_of_earlier_rules(config, workspace, name_of):
        return found
    return name_of(corpus := config.prepare_data(config, None, workspace)), corpus


def run_of_earlier_rules(
    config: RunConfig, workspace: Workspace, name_of: Callable[[Corpus], str]
) -> tuple[str, Corpus] | None:
    """The run that this command began under a release which read the same files otherwise, and its data."""
    records = [record for _, record in _records(workspace, "*") if record.reading_rules < READING_RULES]
    records = [record for record in records if record.stage == config.stage]
    corpus = config.earlier_data(records, workspace) if records and not config.fresh else None
    if not (corpus and (workspace.runs / (name := name_of(corpus))).is_dir()):
        return None
    say(f"Run {name} keeps the tokens that an earlier release gave it. With --fresh, a new run reads the data anew.")
    return name, corpus


def _records(workspace: Workspace, pattern: str) -> Iterator[tuple[str, RunRecord]]:
    for path in workspace.runs.glob(pattern):
        with contextlib.suppress(InputError):  # `runs` reports it
            if record := RunFolder(path).record():
                yield path.name, record


def resumed(config: C, record: RunRecord) -> C:
    """Returns the run's own recipe under this command's limits. Its base has yet to be located."""
    start = Base.of_record(record.base, Path()) if record.base else None
    return config.with_recipe(record.config).with_base(start, record.row_tokens, record.workload)


def require_same_recipe(config: RunConfig, name: str, record: RunRecord) -> None:
    """Flags that the user left out are the run's own. The data and the target are compared elsewhere."""
    if record.stage != config.stage:
        raise different_recipe(name, f"it is a {record.stage} run")
    stored = resumed(config, record).recipe()
    differences = [
        f"{flag(field)} is {stored.get(field)} there and {value} here"
        for field, value in _given_recipe(config).items()
        if field not in (*TARGETS, *(["lr"] if config.rollback else [])) and stored.get(field) != value
    ]
    if differences:
        raise different_recipe(name, "; ".join(differences))


def require_nothing_to_continue(asked: RunConfig) -> None:
    """For a command that means no existing run."""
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


def run_of_earlier_data(config: RunConfig, new: RunRecord, workspace: Workspace) -> str | None:
    """The newest run that this very command made when its data was different."""

    def source(record: RunRecord) -> Json:  # an upload keeps its name, in a folder that is named by its content
        return {key: Path(str(value)).name if workspace.rented else value for key, value in record.source.items()}

    given = _given_recipe(config) | {"vocab_size": new.config.get("vocab_size")}
    found = []
    for run, old in _records(workspace, f"{config.stage.removeprefix('train_')}-{'?' * 10}"):
        same_inputs = source(old) == source(new) and old.base == new.base
        same_flags = all(old.config.get(name) == value for name, value in given.items())
        if same_inputs and same_flags and old.data_fingerprint != new.data_fingerprint:
            found.append((old.id, run))
    return max(found)[1] if found else None


def _given_recipe(config: RunConfig) -> Json:
    return {name: value for name, value in config.as_asked().given().items() if name in config.recipe()}


def start_wanted(asked: C) -> tuple[str, bool] | None:
    wanted = asked.start_asked_for() or asked.start_by_default()
    if wanted and wanted[1] and asked.given().keys() & {"tokenizer", "vocab_size"}:
        raise InputError(f"The base {wanted[0]} brings its own tokenizer. Drop --tokenizer and --vocab-size.")
    return wanted


def with_start(asked: C, workspace: Workspace) -> C:
    """Finds the model that a new run starts from."""
    if asked.start or not (wanted := start_wanted(asked)):
        return asked
    found = find_base(wanted[0], workspace, wanted[1])
    if not found.pretrained:  # an architecture's tokenizer is only the default
        own = found.has_tokenizer and not asked.brings_tokenizer()
        found = dataclasses.replace(found, own_tokenizer=own)
    return asked.with_base(found)


def with_pinned_start(asked: C, name: str, record: RunRecord, workspace: Workspace) -> C:
    """Returns the run's own config. A Hub name without a revision means the commit that the run began with."""
    if wanted := asked.start_asked_for():
        pinned = record.base or {"identity": None, "source": "no model", "pretrained": None}
        repo, revision = (base_folder(wanted[0], workspace) is None and hub_reference(wanted[0])) or (None, None)
        same_repo = repo and not revision and str(pinned["identity"]).startswith(f"hf:{repo}@")
        found = None if same_repo else asked.start or find_base(wanted[0], workspace, wanted[1])
        if wanted[1] != pinned["pretrained"] or (found and found.identity != pinned["identity"]):
            raise different_recipe(name, f"it started from {pinned['source']} as it was then, and not from {wanted[0]}")
        if found and not (workspace.data / pinned["name"]).exists():  # it may be in another place on this machine
            return resumed(asked, record).with_base(dataclasses.replace(found, own_tokenizer=pinned["own_tokenizer"]))
    return resumed(asked, record).with_base(reopen_base(record.base, workspace) if record.base else None)
