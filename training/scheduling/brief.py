"""strategist.json: what a strategist was trained against. It lies in its prepared data, its model and its export."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from training.scheduling.reward import Reward
from training.scheduling.rule import Rule
from training.storage import read_json, write_json

WORLD_KIND, STRATEGIST_KIND = "outcomes", "actions"
"""Their kinds of examples."""
BRIEF_FILE, BRIEF_VERSION = "strategist.json", 1
WARM_START_FILE = "warm_start.safetensors"
WORLD_FOLDER = "world_model"


@dataclass(frozen=True)
class Brief:
    rule: Rule
    reward: Reward
    feature_names: list[str]
    max_new_tokens: int

    @classmethod
    def read(cls, folder: Path) -> "Brief":
        stored = read_json(folder / BRIEF_FILE, BRIEF_VERSION)
        return cls(
            Rule(**stored["rule"]), Reward(**stored["reward"]), stored["feature_names"], stored["max_new_tokens"]
        )

    def write(self, folder: Path) -> None:
        write_json(folder / BRIEF_FILE, {"format_version": BRIEF_VERSION} | dataclasses.asdict(self))
