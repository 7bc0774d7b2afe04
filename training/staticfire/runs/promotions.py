"""A promoted name stands for one run's model. It is one file beside the runs, so changing it is atomic."""

import json
import time
from pathlib import Path

from pydantic import BaseModel, ValidationError

from staticfire.config.errors import InputError
from staticfire.config.storage import MANIFEST, DamagedError, parse_json
from staticfire.costs.ledger import OTHER_USES
from staticfire.engine.flags import RUN_NAME
from staticfire.runs.files import Files, FolderFiles
from staticfire.runs.folder import RUN_VERSION, folder_name

PROMOTION_VERSION = 1
PROMOTIONS_CLAIM = "runs/.promotions"
"""Whoever changes a promoted name holds this claim."""
_FOLDER = f"{OTHER_USES}/promoted"


class Change(BaseModel):
    run: str
    run_id: str
    checkpoint: int | str | None = None
    time: float
    why: str
    back: bool = False
    """Whether this change returned to the model before."""

    @property
    def model(self) -> str:
        """Returns the model's name, as --run and --base take it."""
        return f"{self.run}@{self.checkpoint}" if self.checkpoint else self.run


class Promotion(BaseModel):
    format_version: int = PROMOTION_VERSION
    name: str
    history: list[Change]

    @classmethod
    def read(cls, name: str, runs: Files) -> "Promotion | None":
        if not RUN_NAME.fullmatch(name) or (content := runs.read_bytes(_path(name))) is None:
            return None
        try:
            return cls.model_validate(parse_json(content, _path(name), PROMOTION_VERSION))
        except ValidationError as error:
            raise DamagedError(f"{_path(name)} is damaged. Restore it, or remove it and promote a run.") from error

    @property
    def current(self) -> Change:
        return self.history[-1]

    @property
    def previous(self) -> Change | None:
        """Returns the model that going back would give."""
        stack: list[Change] = []
        for change in self.history:
            stack = stack[:-1] if change.back else [*stack, change]
        return stack[-2] if len(stack) > 1 else None


def _path(name: str) -> str:
    return f"{_FOLDER}/{name}.json"


def promotions(runs: Files) -> list[Promotion]:
    names = (file.removesuffix(".json") for file in runs.names(_FOLDER) if file.endswith(".json"))
    return [found for name in names if (found := Promotion.read(name, runs))]


def promoted_model(name: str, runs: Files | Path) -> Change | None:
    """Returns what a name stands for, or None if it is not a promoted name."""
    found = Promotion.read(name, FolderFiles(runs) if isinstance(runs, Path) else runs)
    return found.current if found else None


def promote(run: str, checkpoint: int | str | None, name: str, why: str, runs: Files) -> Promotion:
    """Makes `name` stand for a finished run's model. The caller holds PROMOTIONS_CLAIM."""
    require_free_name(name, runs)
    change = Change(
        run=run, run_id=_finished_id(run, checkpoint, runs), checkpoint=checkpoint, time=time.time(), why=why
    )
    earlier = Promotion.read(name, runs)
    if earlier and (earlier.current.run_id, earlier.current.model) == (change.run_id, change.model):
        return earlier
    return _written(Promotion(name=name, history=[*(earlier.history if earlier else []), change]), runs)


def go_back(promotion: Promotion, runs: Files) -> Promotion:
    if not (previous := promotion.previous):
        raise InputError(f"{promotion.name} has stood for no model before {promotion.current.model}.")
    if _finished_id(previous.run, previous.checkpoint, runs) != previous.run_id:
        raise InputError(f"Run {previous.run} has been replaced since it was {promotion.name}. Promote a run by name.")
    change = previous.model_copy(update={"time": time.time(), "why": "Gone back.", "back": True})
    return _written(promotion.model_copy(update={"history": [*promotion.history, change]}), runs)


def forget(promotion: Promotion, runs: Files) -> None:
    runs.remove(_path(promotion.name))


def _written(promotion: Promotion, runs: Files) -> Promotion:
    runs.upload({_path(promotion.name): json.dumps(promotion.model_dump(), indent=2).encode()})
    return promotion


def require_free_name(name: str, runs: Files) -> None:
    if not RUN_NAME.fullmatch(name):
        raise InputError(f"{name!r} is no name for a model. Use up to 96 letters, digits, '_', '.' and '-'.")
    if name in runs.names(""):
        raise InputError(f"{name} is the name of a run, so it cannot stand for another. Choose another name.")


def _finished_id(run: str, checkpoint: int | str | None, runs: Files) -> str:
    """Returns the run's id. An unfinished run is refused, because its model still changes."""
    record, result = (runs.read_bytes(f"{run}/{file}") for file in ("config.json", "result.json"))
    if not record:
        raise InputError(f"There is no run {run!r}. `runs` lists them.")
    if not result or parse_json(result, f"{run}/result.json", RUN_VERSION).get("status") != "finished":
        raise InputError(f"Run {run} has not finished, so its model may still change. --finish ends it early.")
    if MANIFEST not in runs.names(f"{run}/model"):
        raise InputError(f"Run {run} has no model. Of a sweep or a pipeline, promote the run that its result names.")
    if isinstance(checkpoint, int) and MANIFEST not in runs.names(f"{run}/checkpoints/{folder_name(checkpoint)}"):
        raise InputError(f"Run {run} has no checkpoint of step {checkpoint}.")
    return parse_json(record, f"{run}/config.json", RUN_VERSION)["id"]


def protected_runs(runs: Files) -> dict[str, str]:
    """Returns the runs that must stay as they are, each with the reason: promoted ones, and those to go back to."""
    found = promotions(runs)
    earlier = {
        each.previous.run: f"what `promote --back --as {each.name}` returns to" for each in found if each.previous
    }
    return earlier | {each.current.run: f"promoted as {each.name}" for each in found}


def require_changeable(run: str, runs: Path) -> None:
    """Refuses to train further, roll back or set aside a promoted run, which would change the model under its name."""
    if why := protected_runs(FolderFiles(runs)).get(run):
        raise InputError(f"Run {run} is {why}, so it stays as it is. Build on it with --base {run} and another --run.")


def require_unpromoted_name(name: str, runs: Path) -> None:
    if found := promoted_model(name, runs):
        raise InputError(f"{name} stands for the promoted run {found.run}. Name another --run.")
