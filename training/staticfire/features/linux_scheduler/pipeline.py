"""The scheduler's stages as a chain under one cap, in which the world model first has to pass a trial."""

import math
from typing import Self

from staticfire.config.storage import Json
from staticfire.runs.chain import Chain

_NEXT_TO_NOTHING = 1e-9  # a limit must be positive; under this one a finished stage reports, and any other pauses
WORLD_STAGE = "train_world_model"
TRIAL_SHARE = 0.1
"""The share of its target after which a world model stops training, unless it beats nearest neighbours."""
TRIAL: Json = {"pause_at": TRIAL_SHARE, "eval_every": 10**9}
"""The world model's flags until then. Its own interval makes the evaluation at the pause as large as the last one."""


def beats(rival: str, metrics: Json) -> bool:
    """Returns whether a world model predicts the held-out wait better than `rival`. Old runs lack the trees' error."""
    return metrics.get("wt_us_error", math.inf) < metrics.get(f"wt_us_{rival}_error", math.inf)


def is_best_simulator(metrics: Json) -> bool:
    return metrics.get("parse_rate", 0) >= 0.99 and beats("neighbours", metrics) and beats("trees", metrics)


def failed_trial(result: Json) -> bool:
    metrics = result.get("metrics", {})
    return result.get("reason") == "pause_at" and "parse_rate" in metrics and not beats("neighbours", metrics)


class SchedulerChain(Chain):
    run: str
    waiting: list[tuple[str, Json]]
    """Each stage with its flags."""
    limits: dict[str, float]
    """max_usd and hours, for all stages together."""
    used: dict[str, dict[str, float]]
    """How much of each limit each of the chain's runs has used, whether or not its stage is skipped now."""
    simulator: str = "neighbours"
    world_run: str | None = None
    results: dict[str, Json] = {}
    budgeted: bool = False
    """Whether max_usd is a budget, of which the world model gets a third."""
    export_usd: float = 0.0
    """What the training stages leave for the export, where that costs money."""
    world_trial: bool = False
    """Whether a pause of the world model is the pipeline's own, at TRIAL_SHARE."""

    def next_stage(self) -> tuple[str, Json] | None:
        if not self.waiting or not all(map(self._is_done, self.results.values())):
            return None
        stage, flags = self.waiting[0]
        if stage == "train_strategist" and self._trusts_world_model():
            flags = flags | {"world_model": self.world_run}
        if stage == "export":
            left = self.limits.get("max_usd", 0) - sum(used["max_usd"] for used in self.used.values())
            return stage, flags | ({"max_usd": max(left, self.export_usd)} if self.export_usd else {})
        for name, limit in self.limits.items():
            others = sum(used[name] for run, used in self.used.items() if run != flags["run"])
            flags = flags | {name: max(limit - others - self.export_usd * (name == "max_usd"), _NEXT_TO_NOTHING)}
        if self.budgeted:
            shares = stage == WORLD_STAGE and any(name == "train_strategist" for name, _ in self.waiting)
            flags = flags | {"budget": min(flags["max_usd"], self.limits["max_usd"] / (3 if shares else 1))}
        return stage, flags

    def after(self, result: Json) -> Self:
        (stage, flags), *waiting = self.waiting
        used = (
            {result["run"]: {"max_usd": result["usd"], "hours": result["seconds"] / 3600}}
            if "seconds" in result
            else {}
        )
        on_trial = self.world_trial and stage == WORLD_STAGE and result.get("reason") == "pause_at"
        if on_trial and not failed_trial(result):
            flags = {name: value for name, value in flags.items() if name != "fresh" and TRIAL.get(name) != value}
            going_on = {"waiting": [(stage, flags), *waiting], "world_trial": False}
            return self.model_copy(update=going_on | {"used": self.used | used})
        changes = {"waiting": waiting, "used": self.used | used, "results": self.results | {stage: result}}
        return self.model_copy(update=changes)

    def result(self) -> Json:
        """Returns the pipeline's result: that of its last training stage, with the outcome of its last stage."""
        stage, last = list(self.results.items())[-1]
        trained = next((result for result in reversed(self.results.values()) if "metrics" in result), {})
        whole: Json = {key: trained[key] for key in ("step", "tokens", "metrics") if key in trained}
        whole |= {
            key: last[key] for key in ("status", "reason", "exit_status", "upload_error", "dry_run") if key in last
        }
        if self._is_done(last):
            whole = {key: value for key, value in whole.items() if key != "reason"} | {"status": "finished"}
        world = self.results.get(WORLD_STAGE, {})
        if "parse_rate" in world.get("metrics", {}) and self._is_done(world):
            whole["world_model"] = self._verdict(world)
        if "error" in last:
            whole["error"] = f"{stage}: {last['error']}"
        usd = sum(used["max_usd"] for used in self.used.values()) + self.results.get("export", {}).get("usd", 0)
        return {"stage": "train_scheduler", "run": self.run, **whole, "usd": round(usd, 6), "stages": self.results}

    def _is_done(self, result: Json) -> bool:
        return result["status"] == "finished" or (self.world_trial and failed_trial(result))

    def _verdict(self, world: Json) -> Json:
        won = {f"beats_{rival}": beats(rival, world["metrics"]) for rival in ("neighbours", "trees")}
        return won | {"stopped_early": world["status"] != "finished", "simulates": self._trusts_world_model()}

    def _trusts_world_model(self) -> bool:
        if self.simulator != "auto":
            return self.simulator == "world-model"
        return is_best_simulator(self.results.get(WORLD_STAGE, {}).get("metrics", {}))
