"""The strategist's two tasks: the warm start on the teacher's labels, and GRPO from there.

Shapes: N states, B answers, F features.
"""

import dataclasses
import functools
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file

from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.order import shuffled
from staticfire.data.corpus.rows import evenly_spaced, examples_of
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.placement import Placement
from staticfire.engine.task import Share
from staticfire.features.linux_scheduler.advice import Policy, is_valid
from staticfire.features.linux_scheduler.config import GrpoFlags
from staticfire.features.linux_scheduler.prompts import action_text, state_text
from staticfire.features.linux_scheduler.reward import EFFECTS, TERMS, RatioReward, applied
from staticfire.features.linux_scheduler.simulators import Neighbours, Simulator, earned, fitted, greedy, of_outcomes
from staticfire.features.linux_scheduler.spec import SPEC_FILE, WARM_START_FILE, WORLD_FOLDER, StrategistSpec
from staticfire.features.linux_scheduler.transitions import Numbers, TransitionSet
from staticfire.features.linux_scheduler.trees import TREES_FILE, Trees
from staticfire.features.linux_scheduler.world_model import WorldModel, WorldSimulator
from staticfire.features.rewards.policy import Groups, PolicyTask, Questions, sharing_rows
from staticfire.grading.flags import PolicyFlags
from staticfire.models.base import Base
from staticfire.models.causal.loading import load_model
from staticfire.models.causal.packing import CausalBatch
from staticfire.models.causal.scorer import Scorer
from staticfire.models.causal.task import CausalTask
from staticfire.models.lora import Lora

_SAMPLES = 5
_WORLD_ROW_TOKENS = 256


class WarmStartTask(CausalTask):
    @functools.cached_property
    def _most_tokens(self) -> int | None:
        """The most answer tokens to train on. A one-token answer ends by itself, so its end token is not learnt."""
        return 1 if StrategistSpec.read(self.corpus.folder).deciles else None

    def keep_rows(self, count: int) -> None:
        examples = [(prompt, answer[: self._most_tokens]) for prompt, answer in examples_of(self.corpus)]
        self._examples = [examples[at] for at in evenly_spaced(len(examples), count)]

    def micro_batches(self, step: int, share: Share) -> Iterator[CausalBatch]:
        rows = (shuffled(step * self._batch + row, len(self._examples), self._seed) for row in range(self._batch))
        return self.scorer.batches(sharing_rows([self._examples[row] for row in rows]), share)

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        held_out = self.rows.held_out(most_tokens)
        scored_BT = held_out.scored_BT & (held_out.scored_BT.cumsum(1) <= (self._most_tokens or math.inf))
        nats_B = self.scorer.nats(dataclasses.replace(held_out, scored_BT=scored_BT), rows, check)
        return {"ar_val_loss": float(nats_B.sum() / scored_BT.sum())}

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        return {}

    def describe_model(self, folder: Path) -> None:
        """Does nothing, so that the weights keep the names that they have in training, for GRPO to continue."""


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
        self._data = TransitionSet.read(corpus.folder)
        self._spec = StrategistSpec.read(corpus.folder)
        sampling = flags.model_dump(include={"generations", "temperature"})
        policy = PolicyFlags(**sampling, max_new_tokens=self._spec.max_new_tokens, loss_type="grpo")
        figures = ["reward", "valid", *(f"{term}_term" for term in TERMS), "equal_groups"]
        if (corpus.folder / WORLD_FOLDER).exists():
            figures.append("world_unparsed")
        super().__init__(base, corpus, seq_len, batch, tokens_per_step, lora, seed, policy, figures)
        self._flags = flags
        self._warm_start = warm_start
        if warm_start:
            assert not self.model.load_state_dict(load_file(warm_start), strict=False).unexpected_keys
        self._prompts = [prompt for prompt, _ in examples_of(corpus)]
        self._neighbours = Neighbours(self._data.train)
        self._trees = Trees.read(corpus.folder)
        self._world = self._load_world(corpus.folder / WORLD_FOLDER)

    def groups(self, questions: Questions, check: Callable[[], None]) -> Groups:
        rows = self.rollouts(questions, check)
        prompts, answers, states, explored = ([row[key] for row in rows] for key in rows[0])
        states_BF = np.array(states)
        own_B = ~np.array(explored)
        answers_B = self._spec.prompt.numbers([self.vocabulary.answer_text(ids) for ids in answers])
        terms = self._spec.reward.terms_of(self._simulate(states_BF, applied(answers_B)), answers_B)
        rewards_B = np.sum(list(terms.values()), axis=0)
        # The logs are about the policy's own answers.
        figures: dict[str, Any] = {f"{name}_term": values[own_B] for name, values in terms.items()}
        figures |= {"reward": rewards_B[own_B], "valid": is_valid(answers_B)[own_B]}
        if self._world:
            figures["world_unparsed"] = np.arange(len(rows)) < self._world.unparsed
        return Groups(prompts, answers, rewards_B, figures, ~own_B)

    def rollouts(self, questions: Questions, check: Callable[[], None] = lambda: None) -> list[dict[str, Any]]:
        """Returns the policy's answers, of which some are replaced by a random action."""
        flags = self._flags
        vocabulary = self.vocabulary
        size = self._flags.generations
        places = [shuffled(number, len(self._prompts), self._seed) for number in questions.numbers]
        prompts = [self._prompts[place] for place in places]
        noise_BT = self.noise(questions, spare=2)
        answers = self.draw(prompts, self.policy.max_new_tokens, noise_BT, check)
        rows = []
        for at, (answer, (*_, chance, where)) in enumerate(zip(answers, noise_BT.tolist(), strict=True)):
            if explored := chance < flags.explore:
                answer = self._spec.prompt.answer_ids(vocabulary, round(2 * where - 1, 1))
            state = self._data.train.states_NF[places[at // size]].tolist()
            rows.append({"prompt_ids": prompts[at // size], "answer_ids": answer, "state": state, "explored": explored})
        return rows

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        states_NF = self._data.val.at_most(len(self.rows.held_out(most_tokens))).states_NF
        answers_N = self._spec.prompt.numbers(self._policy.texts(states_NF, check))
        reward = self._spec.reward
        candidates = {"val_reward": answers_N, "rule_val_reward": self._spec.rule.actions(states_NF)}
        if self._trees:
            candidates["trees_val_reward"] = greedy(reward, self._trees)(states_NF)
        return {"val_valid": float(is_valid(answers_N).mean())} | {
            name: float(earned(reward, self._judge, states_NF, each).mean()) for name, each in candidates.items()
        }

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        states_NF = self._data.val.at_most(_SAMPLES).states_NF
        texts = self._policy.texts(states_NF, check)
        if self._spec.deciles:
            texts = [repr(t) if (action := self._spec.prompt.parse(t)) is None else action_text(action) for t in texts]
        pairs = zip(states_NF, texts, strict=True)
        return {"transitions": "\n".join(f"{state_text(state)} -> {text}" for state, text in pairs)}

    def describe_model(self, folder: Path) -> None:
        super().describe_model(folder)
        shutil.copyfile(self.corpus.folder / SPEC_FILE, folder / SPEC_FILE)
        if self._trees:
            shutil.copyfile(self.corpus.folder / TREES_FILE, folder / TREES_FILE)
        if self._warm_start:
            shutil.copyfile(self._warm_start, folder / WARM_START_FILE)

    @property
    def _policy(self) -> Policy:
        return Policy(self.scorer, self.vocabulary, self._spec.max_new_tokens, self._spec.prompt)

    @functools.cached_property
    def _judge(self) -> Simulator:
        return fitted(self._spec.judge, self._spec.reward, self._data.val)

    def _simulate(self, states_BF: Numbers, actions_B: Numbers) -> Numbers:
        reward = self._spec.reward
        trees = self._trees if self._spec.simulator == "trees" else None
        if self._world:
            self._world.world.scorer.model.to(self.model.device)
            outcomes = self._world(states_BF, actions_B)
            if not isinstance(reward, RatioReward):
                return reward.effects(states_BF, outcomes)
        effects_B3 = (trees or of_outcomes(reward, self._neighbours))(states_BF, actions_B)
        if self._world:  # it writes no ratios, and so tells only the task's own wait
            effects_B3[:, EFFECTS.index("wait")] = reward.wait_term(states_BF, outcomes.next_NKF)
        return effects_B3

    def _load_world(self, folder: Path) -> WorldSimulator | None:
        if not folder.exists():
            return None
        model = load_model(folder, None, Placement.current()).eval()
        vocabulary = Vocabulary.pretrained(folder, model.config.get_text_config().vocab_size, "the world model")
        return WorldSimulator(WorldModel(Scorer(model, _WORLD_ROW_TOKENS), vocabulary), self._neighbours)
