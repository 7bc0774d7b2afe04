"""This module upgrades what earlier releases stored in a run's folder. The files themselves are left as they are."""

from pathlib import Path

from staticfire.config.secrets import masked, masked_arguments
from staticfire.config.storage import Json

FIRST_METHOD: Json = {"prompt": "numbers", "teacher": "rule", "simulator": "neighbours", "objective": "changes"}
"""These values describe how a strategist was trained before there were flags for that."""


def upgrade_record(stored: Json) -> Json:
    """Gives config.json the flags and names that came later, with the values that the run has trained with."""
    recipe = stored.get("config")
    if not isinstance(recipe, dict):
        return stored
    if stored.get("stage") == "train_diffusion" and "recipe_version" not in recipe:
        recipe = {"recipe_version": 1, "full_sequence": not recipe.get("block_size")} | recipe
    if stored.get("stage") == "train_strategist":
        recipe = FIRST_METHOD | recipe
    if stored.get("stage") == "run_script":  # this also keeps keys out of a new record
        recipe = recipe | {"args": masked_arguments(str(recipe["args"]))}
        recipe["requirements"] = masked(str(recipe["requirements"]))
    if (execution := stored.get("execution") or {}).get("name") == "1 threads":  # by its name a run knows its machine
        stored = stored | {"execution": execution | {"name": "1 thread"}}
    budget = stored.get("budget")
    return {"limits": {"budget": budget, "max_usd": budget} if budget else {}} | stored | {"config": recipe}


def script_hashes(source: Json, current: dict[str, str], code: Path, record_file: Path) -> dict[str, str | None]:
    """Returns the hashes that a script's files had when its run copied them.

    A run that stored none is taken to have the `current` version of each file that the script has written to since.
    """
    if "hashes" in source:
        return source["hashes"]
    copied = record_file.stat().st_mtime_ns
    written = {name for name in source["files"] if (code / name).exists() and (code / name).stat().st_mtime_ns > copied}
    return {name: current.get(name) if name in written else None for name in source["files"]}


def upgrade_checkpoint(state: Json) -> Json:
    return {"skipped_steps": 0.0} | state


def upgrade_figures(figures: Json, recipe: Json) -> Json:
    """Drops the figures and the sample of a mode that the run did not train."""
    untrained = {0: "ar", 1: "diffusion"}.get(recipe.get("ar_fraction", 0.5))
    return {name: value for name, value in figures.items() if name.partition("_")[0] != untrained}


def upgrade_result(stored: Json, recipe: Json) -> Json:
    """Applies `upgrade_figures` to a stored result or evaluation."""
    if recipe.get("ar_fraction") not in (0, 1):  # other stages have keys of the same names
        return stored
    found = stored | {key: upgrade_figures(stored[key], recipe) for key in ("metrics", "samples") if stored.get(key)}
    if "curve" in stored:
        found["curve"] = [point for point in stored["curve"] if upgrade_figures({point["mode"]: 0}, recipe)]
    return found
