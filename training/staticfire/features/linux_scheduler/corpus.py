"""Turning transitions into a corpus: the examples of one stage, with the numbers themselves beside them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from staticfire.config.console import say, warn
from staticfire.config.errors import InputError
from staticfire.config.storage import Json, json_sha256, seal
from staticfire.config.workspace import Workspace
from staticfire.data.cache import cached_folder
from staticfire.data.chat.examples import Example
from staticfire.data.chat.sizes import ExampleSizes
from staticfire.data.chat.split import MOST_HELD_OUT_ROWS
from staticfire.data.chat.tokenizing import ExampleEncoder, write_examples
from staticfire.data.corpus.folder import CorpusWriter
from staticfire.data.flags import DataFlags
from staticfire.data.prepare import is_prepared_name, prepared_folder
from staticfire.data.vocabulary import Vocabulary
from staticfire.features.linux_scheduler.prompts import (
    NUMBERS,
    DecilePrompt,
    Prompt,
    answered,
    asking_outcome,
    outcome_text,
)
from staticfire.features.linux_scheduler.reward import RewardFlags
from staticfire.features.linux_scheduler.spec import (
    STRATEGIST_KIND,
    WORLD_FOLDER,
    WORLD_KIND,
    MethodFlags,
    Rule,
    RuleFlags,
    StrategistSpec,
)
from staticfire.features.linux_scheduler.teaching import Teaching, choose
from staticfire.features.linux_scheduler.transition_folder import RATIOS, TransitionFolder
from staticfire.features.linux_scheduler.transitions import Numbers, Transitions, TransitionSet
from staticfire.migrations.runs import FIRST_METHOD
from staticfire.models.base import Base, find_base, read_about
from staticfire.models.saved import copy_base

Examples = Callable[[Transitions], Iterator[Example]]
_TOKENS_PER_CHARACTER = 0.75  # digits are tokens
_ONE_LABEL_SHARE = 0.95
_FIRST = MethodFlags(**FIRST_METHOD)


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
        data = self._read(flags)
        self._write(data, self._examples(data), None, flags, vocabulary, destination)

    def _write(
        self,
        data: TransitionSet,
        examples: Examples,
        added: object,
        flags: DataFlags,
        vocabulary: Vocabulary,
        destination: Path,
    ) -> None:
        """Writes the transitions and their examples as a corpus. `added` identifies any further files in the folder."""
        writer = CorpusWriter(destination, vocabulary)
        numbers = data.write(destination)
        besides = json_sha256([numbers, added])
        encoder = ExampleEncoder(vocabulary, rules=flags.rules)
        facts = write_examples(writer, examples(data.train), examples(data.val), encoder)
        writer.finish(0, facts | {"examples": self.kind, "text_sha256": numbers, "besides_sha256": besides})

    def _read(self, flags: DataFlags) -> TransitionSet:
        data = TransitionFolder.find(flags.data).read(flags.encoding)
        train = data.train.at_most(flags.limit or self.most_rows)
        read = len(data.train)
        taken = f", and took {len(train):,} evenly spaced" if len(train) < read else ""
        say(f"Read {read:,} training transitions{taken}.")
        val, test = (split.at_most(MOST_HELD_OUT_ROWS) for split in (data.val, data.test))
        data = replace(data, train=train, val=val, test=test)
        data.require_varying_action(flags.data)
        return data

    def _examples(self, data: TransitionSet) -> Examples:
        def examples(rows: Transitions) -> Iterator[Example]:
            columns = rows.states_NF, rows.actions_N, rows.next_NF, rows.others_N
            for state, action, after, others in zip(*columns, strict=True):
                answer = outcome_text(state, after, others if data.has_others else None)
                yield answered(asking_outcome(state, action), answer)

        return examples


@dataclass(frozen=True)
class StrategistCorpus(WorldCorpus):
    """A corpus whose rows the teacher labels. The warm start learns some of the labels, and GRPO uses the prompts."""

    kind: ClassVar[str] = STRATEGIST_KIND
    most_rows: ClassVar[int] = 10_000

    rule: RuleFlags
    reward: RewardFlags
    max_new_tokens: int
    world_model: str | None
    method: MethodFlags = _FIRST

    def key(self, flags: DataFlags, workspace: Workspace) -> tuple[str, object]:
        (label, content) = super().key(flags, workspace)
        world = self._world(workspace)
        settings = [self.rule.model_dump(), self.reward.model_dump(), self.max_new_tokens]
        return label, [content, settings, world and world.identity, *self._later_method]

    def build(self, flags: DataFlags, vocabulary: Vocabulary, workspace: Workspace, destination: Path) -> None:
        world = self._world(workspace)
        data = self._read(flags)
        plain = self._spec(data)
        is_first = not (self._later_method or data.window_ms)
        teaching = Teaching(plain, plain.rule.actions) if is_first else choose(plain, self.method, data)
        if (spec := teaching.spec).teacher == "rule":
            _describe(spec.rule, data)
        spec.write(destination)
        if teaching.trees:
            teaching.trees.write(destination)
        if world:
            (destination / WORLD_FOLDER).mkdir()
            copy_base(world, workspace, destination / WORLD_FOLDER)
        if isinstance(prompt := spec.prompt, DecilePrompt):
            vocabulary = vocabulary.with_template(prompt.template(spec.window_ms))
        # This names prepared data that users have stored, so it keeps the class name that it began with.
        added = [repr(spec).replace(type(spec).__name__, "Brief", 1), world and world.identity, *self._later_method]
        self._write(data, _labelled(prompt, teaching.teacher), added, flags, vocabulary, destination)

    @property
    def _later_method(self) -> list[Json]:
        """The method's flags, for the data's key. It is empty for the first method, so that its data keeps its name."""
        return [method] if (method := self.method.model_dump()) != FIRST_METHOD else []

    def _examples(self, data: TransitionSet) -> Examples:
        """Returns stand-in examples of the right length, without fitting anything."""
        longest = DecilePrompt({name: [] for name in ("exec_ns", "wt_us", "sprio")})
        return _labelled(longest if self.method.prompt == "deciles" else NUMBERS, self._spec(data).rule.actions)

    def _spec(self, data: TransitionSet) -> StrategistSpec:
        objective = self.method.objective
        if objective == "ratios" and not data.has_ratios:
            raise InputError(
                f"--objective ratios needs rows with {' and '.join(RATIOS)}. record_transitions writes them."
            )
        if not (data.has_others or data.has_ratios):
            warn(
                "The data does not record the other tasks' wait, so raising a task's priority costs them nothing here."
            )
        if objective == "auto":
            objective = "ratios" if data.has_ratios else "changes"
            if data.recorded and not data.has_ratios:
                warn(
                    "This recording is too old for --objective ratios. Under `changes`, no policy has beaten doing "
                    "nothing on the recorder's workload. Record again."
                )
        reward = self.reward.reward(data.train, objective)
        return StrategistSpec(self.rule.rule(data), reward, data.feature_names, self.max_new_tokens)

    def _world(self, workspace: Workspace) -> Base | None:
        world = find_base(self.world_model, workspace) if self.world_model else None
        if world and read_about(world.folder).get("examples") != WORLD_KIND:
            raise InputError(f"--world-model {self.world_model} is no world model. Give a train_world_model run.")
        return world


def stored_transitions(value: str, encoding: str | None, workspace: Workspace) -> Path:
    """Returns a workspace folder that `TransitionSet.read` opens, so that a GPU downloads and parses nothing."""
    if is_prepared_name(value):
        return prepared_folder(value, workspace)
    folder = TransitionFolder.find(value)

    def build(destination: Path, _: Path) -> None:
        (data := folder.read(encoding)).require_varying_action(value)
        data.write(destination)
        seal(destination)

    return cached_folder(workspace, folder.label, json_sha256([folder.fingerprint(), encoding])[:12], build)[0]


def _labelled(prompt: Prompt, teacher: Callable[[Numbers], Numbers]) -> Examples:
    def examples(rows: Transitions) -> Iterator[Example]:
        for state, action in zip(rows.states_NF, teacher(rows.states_NF), strict=True):
            yield answered(prompt.asking(state), prompt.answer(action))

    return examples


def _describe(rule: Rule, data: TransitionSet) -> None:
    say(f"The rule's thresholds: wt_us > {rule.high_wait:g}, csw > {rule.high_switches:g}, wt_us < {rule.low_wait:g}.")
    labels, counts = np.unique(rule.actions(data.train.states_NF), return_counts=True)
    if (share := counts.max() / counts.sum()) >= _ONE_LABEL_SHARE:
        warn(
            f"The rule gives {labels[counts.argmax()]:g} for {share:.0%} of the rows. --fit-rule suits it to the data."
        )
