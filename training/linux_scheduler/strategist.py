"""The strategist's two tasks: the warm start on the rule's labels, and GRPO from there.

Shapes: N states, B answers, F features.
"""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file

from training.data.corpus.folder import Corpus
from training.data.corpus.rows import TokenRows, evenly_spaced, examples_of, shuffled
from training.data.vocabulary import Vocabulary
from training.engine.placement import Placement
from training.engine.task import Share
from training.linux_scheduler.config import GrpoFlags
from training.linux_scheduler.neighbours import Neighbours
from training.linux_scheduler.policy import Policy, as_numbers, is_valid
from training.linux_scheduler.prompts import action_text, state_text
from training.linux_scheduler.reward import TERMS, applied
from training.linux_scheduler.spec import SPEC_FILE, WARM_START_FILE, WORLD_FOLDER, StrategistSpec
from training.linux_scheduler.transitions import TransitionSet
from training.linux_scheduler.world_model import WorldModel, WorldSimulator
from training.models.base import Base
from training.models.causal.batched import answer_text
from training.models.causal.loading import load_model
from training.models.causal.packing import CausalBatch
from training.models.causal.scorer import Scorer
from training.models.causal.task import CausalTask
from training.models.lora import Lora
from training.rewards.flags import PolicyFlags
from training.rewards.policy import Groups, PolicyTask, Questions

_SAMPLES = 5
_SAMPLING = {"generations", "max_new_tokens", "temperature"}


class WarmStartTask(CausalTask):
    def keep_rows(self, count: int) -> None:
        examples = list(examples_of(self.corpus))
        self._examples = [examples[at] for at in evenly_spaced(len(examples), count)]

    def micro_batches(self, step: int, share: Share) -> Iterator[CausalBatch]:
        rows = (shuffled(step * self._batch + row, len(self._examples), self._seed) for row in range(self._batch))
        return self.scorer.batches(TokenRows.of([self._examples[row] for row in rows]), share)

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        return {}

    def describe_model(self, folder: Path) -> None:
        """Its weights stay under the names that training has, for GRPO to continue."""


class GrpoTask(PolicyTask):
    if_rewards_are_equal = "raise --explore or --temperature"

    def __init__(
        self,
        base: Base,
        corpus: Corpus,
        seq_len: int,
        batch: int,
        tokens_per_step: int,
        lora: Lora | None,
        seed: int,
        flags: GrpoFlags,
        warm_start: Path | None,
    ) -> None:
        policy = PolicyFlags(**flags.model_dump(include=_SAMPLING), loss_type="grpo")
        figures = ["reward", "valid", *(f"{term}_term" for term in TERMS), "equal_groups"]
        figures += ["world_unparsed"] * (corpus.folder / WORLD_FOLDER).exists()
        super().__init__(base, corpus, seq_len, batch, tokens_per_step, lora, seed, policy, figures)
        self._flags, self._warm_start = flags, warm_start
        if warm_start:
            assert not self.model.load_state_dict(load_file(warm_start), strict=False).unexpected_keys
        self._data, self._brief = TransitionSet.read(corpus.folder), StrategistSpec.read(corpus.folder)
        self._prompts = [prompt for prompt, _ in examples_of(corpus)]
        self._neighbours = Neighbours(self._data.train)
        self._world = self._load_world(corpus.folder / WORLD_FOLDER)

    def groups(self, questions: Questions, check: Callable[[], None]) -> Groups:
        rows = self.rollouts(questions, check)
        prompts, answers, states, explored = ([row[key] for row in rows] for key in rows[0])
        states_BF, own_B = np.array(states), ~np.array(explored)
        answers_B = as_numbers([answer_text(self.vocabulary, ids) for ids in answers])
        if self._world:
            self._world.world.scorer.model.to(self.model.device)
        outcomes = (self._world or self._neighbours)(states_BF, applied(answers_B))
        terms = self._brief.reward.terms(states_BF, answers_B, outcomes)
        rewards_B = np.sum(list(terms.values()), axis=0)
        # The logs are about the policy's own answers.
        figures: dict[str, Any] = {f"{name}_term": values[own_B] for name, values in terms.items()}
        figures |= {"reward": rewards_B[own_B], "valid": is_valid(answers_B)[own_B]}
        if self._world:
            figures["world_unparsed"] = np.arange(len(rows)) < self._world.unparsed
        return Groups(prompts, answers, rewards_B, figures, ~own_B)

    def rollouts(self, questions: Questions, check: Callable[[], None] = lambda: None) -> list[dict[str, Any]]:
        """The policy's answers, of which some are replaced by a random action."""
        flags, vocabulary, size = self._flags, self.vocabulary, self._flags.generations
        places = [shuffled(number, len(self._prompts), self._seed) for number in questions.numbers]
        prompts, noise_BT = [self._prompts[place] for place in places], self.noise(questions, spare=2)
        answers, rows = self.draw(prompts, flags.max_new_tokens, noise_BT, check), []
        for at, (answer, (*_, chance, where)) in enumerate(zip(answers, noise_BT.tolist(), strict=True)):
            if explored := chance < flags.explore:
                answer = [*vocabulary.encode(action_text(round(2 * where - 1, 1))), vocabulary.end_of_answer]
            state = self._data.train.states_NF[places[at // size]].tolist()
            rows.append({"prompt_ids": prompts[at // size], "answer_ids": answer, "state": state, "explored": explored})
        return rows

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        states_NF = self._data.val.at_most(len(self.rows.held_out(most_tokens))).states_NF
        answers_N, simulator = as_numbers(self._policy.texts(states_NF, check)), Neighbours(self._data.val)
        candidates = {"val_reward": answers_N, "rule_val_reward": self._brief.rule.actions(states_NF)}
        return {"val_valid": float(is_valid(answers_N).mean())} | {
            name: float(self._brief.reward.total(states_NF, each, simulator(states_NF, applied(each))).mean())
            for name, each in candidates.items()
        }

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        states_NF = self._data.val.at_most(_SAMPLES).states_NF
        pairs = zip(states_NF, self._policy.texts(states_NF, check), strict=True)
        return {"transitions": "\n".join(f"{state_text(state)} -> {text}" for state, text in pairs)}

    def describe_model(self, folder: Path) -> None:
        super().describe_model(folder)
        shutil.copyfile(self.corpus.folder / SPEC_FILE, folder / SPEC_FILE)
        if self._warm_start:
            shutil.copyfile(self._warm_start, folder / WARM_START_FILE)

    @property
    def _policy(self) -> Policy:
        return Policy(self.scorer, self.vocabulary, self._flags.max_new_tokens)

    def _load_world(self, folder: Path) -> WorldSimulator | None:
        if not folder.exists():
            return None
        model = load_model(folder, None, Placement.current()).eval()
        vocabulary = Vocabulary.pretrained(folder, model.config.get_text_config().vocab_size, "the world model")
        return WorldSimulator(WorldModel(Scorer(model, self._seq_len), vocabulary), self._neighbours)
