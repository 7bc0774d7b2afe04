"""Drawing answers in batches, and GRPO's loss against TRL's."""

import copy
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import transformers
from trl import GRPOConfig, GRPOTrainer

from staticfire.features.rewards.policy import Rollout, advantages, policy_batches, policy_loss, token_weights
from staticfire.models.causal.model import CausalModel
from staticfire.models.causal.scorer import Scorer, likelihoods, token_nats
from tests.bases import random_model

PROMPTS = [[1, 5, 6, 7, 8, 9], [1, 5, 20], [1, 5, 6, 30]]


def writer(scorer, *stop_ids):
    vocabulary = SimpleNamespace(stop_ids=set(stop_ids), unspeakable=list, special=SimpleNamespace(mask=None))
    return CausalModel.sharing(scorer, vocabulary, 64)


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("gpt2", {}), ("mistral", {"sliding_window": 3})])
def test_batched_answers_are_those_of_each_prompt_alone(family, changes):
    scorer = Scorer(random_model(family, **changes), 64)
    settings = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
    with scorer.usual_attention():
        expected = [scorer.model.generate(torch.tensor([p]), **settings)[0, len(p) :].tolist() for p in PROMPTS]
    complete = writer(scorer).complete
    assert complete(PROMPTS, 5) == expected
    assert writer(scorer, expected[1][0]).complete(PROMPTS, 5)[1] == expected[1][:1]
    assert complete(PROMPTS, [2, 5, 3], at_once=2) == [expected[0][:2], expected[1], expected[2][:3]]
    noise = np.random.default_rng(0).random((6, 5))
    assert complete(PROMPTS, [1, 5, 2], noise_BT=noise)[2:4] == complete(PROMPTS[1:2], 5, noise_BT=noise[2:4])
    scores = likelihoods(scorer, [(PROMPTS[0], expected[0]), (PROMPTS[0], [expected[0][0], expected[0][1] + 1])])
    assert [greedy for _, greedy in scores] == [True, False]


def test_what_prompts_share_is_read_once_and_a_finished_answer_leaves_the_batch():
    model, tokens = writer(Scorer(random_model("llama"), 64)), []
    assert model.prepared_network
    model.scorer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
    prompts = [[*range(40, 60), *prompt] for prompt in PROMPTS]
    model.complete(prompts, [2, 4, 2], noise_BT=np.random.default_rng(0).random((6, 4)))
    # The first prompt; the rest of the others; and then a token for each answer that goes on.
    assert tokens == [26, 2 + 2 + 2, 5, 3, 2, 1]


def test_equal_and_missing_rewards_give_no_advantage():
    rewards = np.array([0.1, 0.1, 0.1, 1, np.nan, 0, np.nan, np.nan, np.nan, np.nan, 5, np.nan])
    assert advantages(rewards, 3).tolist() == [
        0,
        0,
        0,
        pytest.approx(0.707, 1e-3),
        0,
        pytest.approx(-0.707, 1e-3),
        *[0] * 6,
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("loss_type", "beta"), [("grpo", 0), ("dapo", 0.5), ("dr_grpo", 0)])
def test_the_advantages_loss_and_gradients_are_trls(bases, tmp_path, loss_type, beta):
    def reward(completion_ids, **_):
        return [float(ids[0] % 7) for ids in completion_ids]

    rows = [{"prompt": text} for text in ("the rocket burns", "a valve") for _ in range(4)]
    settings = {"num_generations": 4, "max_completion_length": 6, "temperature": 0.7, "loss_type": loss_type}
    settings = GRPOConfig(tmp_path, use_cpu=True, bf16=False, report_to="none", beta=beta, **settings)
    model, tokenizer = transformers.AutoModelForCausalLM, transformers.AutoTokenizer.from_pretrained(bases())
    model, ours, reference = model.from_pretrained(bases()).train(), *(CausalModel.load(bases()) for _ in range(2))
    trl = GRPOTrainer(model, reward, settings, datasets.Dataset.from_list(rows), None, tokenizer)
    trl.current_gradient_accumulation_steps = 1
    for each in (model, ours.scorer.model):  # away from the reference
        each.model.norm.weight.data *= 1.3
    theirs = trl._generate_and_score_completions(copy.deepcopy(rows))
    theirs["completion_mask"][1, 3:] = 0  # an answer that ended early
    theirs["num_items_in_batch"] = theirs["completion_mask"].sum()
    (expected := trl.compute_loss(model, theirs)).backward()

    prompts, answers = (
        [ids[mask > 0].tolist() for ids, mask in zip(theirs[f"{p}_ids"], theirs[f"{p}_mask"], strict=True)]
        for p in ("prompt", "completion")
    )
    own = advantages(np.array(reward(answers)), 4)
    rollouts = list(map(Rollout, prompts, answers, own, token_weights(np.array(list(map(len, answers))), loss_type, 6)))
    batches, loss = list(policy_batches(ours.scorer, rollouts, 20)), 0
    for batch in batches:
        with torch.no_grad():
            nats = token_nats(reference.scorer, batch, 0.7) if beta else None
        loss += policy_loss(ours.scorer, type(batch)(**vars(batch) | {"reference_S": nats}), 0.7, beta)[0]
    loss.backward()
    assert len(batches) > 2
    torch.testing.assert_close((torch.tensor(own).float(), loss), (theirs["advantages"], expected))
    for mine, other in zip(ours.scorer.model.parameters(), model.parameters(), strict=True):
        assert other.grad.any()
        torch.testing.assert_close(mine.grad, other.grad, atol=1e-5, rtol=1e-3)
