"""Transitions to a corpus: the examples of one stage, with the numbers themselves beside them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from training.console import say, warn
from training.data.cache import cached_folder
from training.data.chat.examples import Example
from training.data.chat.sizes import ExampleSizes
from training.data.chat.tokenizing import MOST_HELD_OUT_ROWS, ExampleEncoder, write_examples
from training.data.corpus.folder import CorpusWriter
from training.data.flags import DataFlags
from training.data.prepare import is_prepared_name, prepared_folder
from training.data.vocabulary import Vocabulary
from training.errors import InputError
from training.linux_scheduler.prompts import action_text, answered, asking_action, asking_outcome, outcome_text
from training.linux_scheduler.reward import RewardFlags
from training.linux_scheduler.spec import STRATEGIST_KIND, WORLD_FOLDER, WORLD_KIND, Rule, RuleFlags, StrategistSpec
from training.linux_scheduler.transition_folder import TransitionFolder
from training.linux_scheduler.transitions import Transitions, TransitionSet
from training.models.base import Base, find_base, read_about
from training.models.saved import copy_base
from training.storage import json_sha256, seal
from training.workspace import Workspace

Examples = Callable[[Transitions], Iterator[Example]]
_TOKENS_PER_CHARACTER = 0.75  # digits are tokens
_ONE_LABEL_SHARE = 0.95


class WorldCorpus:
    kind: ClassVar[str] = WORLD_KIND
    most_rows: ClassVar[int] = 50_000

    def key(self, flags: DataFlags, workspace: Workspace) -> tuple[str, object]:
        folder = TransitionFolder.find(flags.data)
        return folder.label, [self.kind, folder.fingerprint(), flags.encoding, flags.limit or self.most_rows]

    def sizes(self, flags: DataFlags) -> ExampleSizes:
        data = self._read(flags)
        rows = self._examples(data)(data.train.at_most(1000))
        chars = np.array([[sum(len(turn["content"]) for turn in row), len(row[0]["content"])] for row in rows])
        return ExampleSizes(*(np.resize(chars, (len(data.train), 2)).T * _TOKENS_PER_CHARACTER).astype(np.int64))

    def build(self, flags: DataFlags, vocabulary: Vocabulary, workspace: Workspace, destination: Path) -> None:
        data, writer = self._read(flags), CorpusWriter(destination, vocabulary)
        examples, numbers = self._examples(data), data.write(destination)
        besides = json_sha256([numbers, self._add_files(data, workspace, destination)])
        encoder = ExampleEncoder(vocabulary, first_rules=flags.first_rules)
        facts = write_examples(writer, examples(data.train), examples(data.val), encoder)
        writer.finish(0, facts | {"examples": self.kind, "text_sha256": numbers, "besides_sha256": besides})

    def _read(self, flags: DataFlags) -> TransitionSet:
        data = TransitionFolder.find(flags.data).read(flags.encoding)
        train, read = data.train.at_most(flags.limit or self.most_rows), len(data.train)
        say(f"Read {read:,} training transitions{f', and took {len(train):,} evenly spaced' * (len(train) < read)}.")
        held_out = (split.at_most(MOST_HELD_OUT_ROWS) for split in (data.val, data.test))
        data = TransitionSet(train, next(held_out), next(held_out), data.feature_names, data.recorded, data.has_others)
        data.require_varying_action(flags.data)
        return data

    def _examples(self, data: TransitionSet) -> Examples:
        def examples(rows: Transitions) -> Iterator[Example]:
            for state, action, after, others in zip(*vars(rows).values(), strict=True):
                answer = outcome_text(state, after, others if data.has_others else None)
                yield answered(asking_outcome(state, action), answer)

        return examples

    def _add_files(self, data: TransitionSet, workspace: Workspace, destination: Path) -> object:
        """Returns what identifies them."""
        return None


@dataclass(frozen=True)
class StrategistCorpus(WorldCorpus):
    """Every row is labelled by the rule. The warm start learns some of the labels, and GRPO uses the prompts."""

    kind: ClassVar[str] = STRATEGIST_KIND
    most_rows: ClassVar[int] = 10_000

    rule: RuleFlags
    reward: RewardFlags
    max_new_tokens: int
    world_model: str | None

    def key(self, flags: DataFlags, workspace: Workspace) -> tuple[str, object]:
        (label, content), world = super().key(flags, workspace), self._world(workspace)
        settings = [self.rule.model_dump(), self.reward.model_dump(), self.max_new_tokens]
        return label, [content, settings, world and world.identity]

    def _examples(self, data: TransitionSet) -> Examples:
        _describe(rule := self.rule.rule(data), data)

        def examples(rows: Transitions) -> Iterator[Example]:
            for state, action in zip(rows.states_NF, rule.actions(rows.states_NF), strict=True):
                yield answered(asking_action(state), action_text(action))

        return examples

    def _add_files(self, data: TransitionSet, workspace: Workspace, destination: Path) -> object:
        brief = StrategistSpec(
            self.rule.rule(data), self.reward.reward(data.train), data.feature_names, self.max_new_tokens
        )
        brief.write(destination)
        if not data.has_others:
            warn(
                "The data does not record the other tasks' wait, so raising a task's priority costs them nothing here."
            )
        if world := self._world(workspace):
            (destination / WORLD_FOLDER).mkdir()
            copy_base(world, workspace, destination / WORLD_FOLDER)
        # The key names prepared data that users have stored, so it keeps the class name that it began with.
        return [repr(brief).replace(type(brief).__name__, "Brief", 1), world and world.identity]

    def _world(self, workspace: Workspace) -> Base | None:
        world = find_base(self.world_model, workspace) if self.world_model else None
        if world and read_about(world.folder).get("examples") != WORLD_KIND:
            raise InputError(f"--world-model {self.world_model} is no world model. Give a train_world_model run.")
        return world


def stored_transitions(value: str, encoding: str | None, workspace: Workspace) -> Path:
    """A folder in the workspace that `TransitionSet.read` opens, so that a GPU downloads and parses nothing."""
    if is_prepared_name(value):
        return prepared_folder(value, workspace)
    folder = TransitionFolder.find(value)

    def build(destination: Path, _: Path) -> None:
        (data := folder.read(encoding)).require_varying_action(value)
        data.write(destination)
        seal(destination)

    return cached_folder(workspace, folder.label, json_sha256([folder.fingerprint(), encoding])[:12], build)[0]


def _describe(rule: Rule, data: TransitionSet) -> None:
    say(f"The rule's thresholds: wt_us > {rule.high_wait:g}, csw > {rule.high_switches:g}, wt_us < {rule.low_wait:g}.")
    labels, counts = np.unique(rule.actions(data.train.states_NF), return_counts=True)
    if (share := counts.max() / counts.sum()) >= _ONE_LABEL_SHARE:
        warn(
            f"The rule gives {labels[counts.argmax()]:g} for {share:.0%} of the rows. --fit-rule suits it to the data."
        )
