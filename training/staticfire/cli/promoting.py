"""The `promote` command makes a name stand for a run's model, takes that back, and shows the history."""

import time

from staticfire.cli.control import Here, OnModal, Place, locate
from staticfire.config.console import table
from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.models.of_runs import split_step
from staticfire.runs.promotions import PROMOTIONS_CLAIM, Promotion, forget, go_back, promote, promotions


def promote_run(value: str, name: str, workspace: Workspace) -> tuple[Json, str]:
    """Promotes RUN, RUN@STEP, or what another promoted name stands for, in the place where that run is."""
    named, checkpoint = split_step(value)
    place, run = locate(named, workspace)
    if other := Promotion.read(named.removeprefix("modal:"), place.runs):
        checkpoint = checkpoint or split_step(other.current.model)[1]
    with place.claim(PROMOTIONS_CLAIM):
        return _changed(promote(run, checkpoint, name.removeprefix("modal:"), "By `promote`.", place.runs), place)


def change_name(name: str, back: bool, workspace: Workspace) -> tuple[Json, str]:
    """Takes the name back to its previous model, or else removes it."""
    place, _ = _find(name, workspace)
    with place.claim(PROMOTIONS_CLAIM):
        _, found = _find(name, workspace)  # as it is now
        if back:
            return _changed(go_back(found, place.runs), place)
        forget(found, place.runs)
    text = f"{found.name} stands for nothing now. Run {found.current.run} is as it was."
    return {"status": "finished", "name": found.name, "run": None}, text


def show_history(name: str, workspace: Workspace) -> tuple[Json, str]:
    place, found = _find(name, workspace)
    rows = [
        [time.strftime("%Y-%m-%d %H:%M", time.localtime(each.time)), each.model, each.why] for each in found.history
    ]
    return _changed(found, place)[0], "\n".join(table(["When", found.name, "Why"], rows))


def promoted_names(places: list[Place]) -> list[Json]:
    return [
        {"name": each.name, "run": each.current.model, "where": place.label}
        for place in places
        for each in promotions(place.runs)
    ]


def promoted_lines(names: list[Json]) -> list[str]:
    return [f"{each['name']} stands for {each['run']}, {each['where']}." for each in names]


def _find(name: str, workspace: Workspace) -> tuple[Place, Promotion]:
    if found := Promotion.read(name, (here := Here(workspace)).runs):
        return here, found
    modal = OnModal.if_logged_in(workspace)
    if modal and (found := Promotion.read(name.removeprefix("modal:"), modal.runs)):
        return modal, found
    raise InputError(f"No run is promoted as {name!r}. `promote` lists the names.")


def _changed(promotion: Promotion, place: Place) -> tuple[Json, str]:
    previous = promotion.previous
    result: Json = {"status": "finished", "name": promotion.name, "run": promotion.current.model}
    result |= {"previous": previous and previous.model, "history": promotion.model_dump()["history"]}
    text = f"{promotion.name} stands for {promotion.current.model}, {place.label}."
    return result, text + (f" `promote --back --as {promotion.name}` returns to {previous.model}." if previous else "")
