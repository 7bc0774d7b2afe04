"""train_dpo: its loss, its reference, and the use of its runs."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from staticfire.data.preview import Preview
from staticfire.engine.flags import RunFlags
from staticfire.engine.hardware import choose_hardware
from staticfire.engine.stopping import Stop
from staticfire.engine.task import Share
from staticfire.engine.trainer import Trainer
from staticfire.engine.workload import Layout
from staticfire.features.preferences import task as task_module
from staticfire.stages import train_sft
from staticfire.stages.train_dpo import Config
from staticfire.train.identity import with_base
from staticfire.train.job import TrainingJob
from tests.bases import TEMPLATE, pairs, refusal, save_base, stage, write_rows
from tests.running import arguments, call, finish, start, summary

ANSWERS = {"the valve stops", "a rocket burns fuel slowly"}
KINDS = {"adapter": {"lora_rank": 4}, "all weights": {"all_weights": True}}
slow = pytest.mark.slow


def preferences(count):
    return [
        {"prompt": r["prompt"], "chosen": r["response"], "rejected": min(ANSWERS - {r["response"]})}
        for r in pairs(count)
    ]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Ten pairs to train on, so that a batch of four straddles two passes."""
    folder, rows = tmp_path_factory.mktemp("preferences"), preferences(16)
    return {"data": write_rows(folder / "a.jsonl", rows[:10]), "val_data": write_rows(folder / "b.jsonl", rows[10:])}


def built(workspace, **flags):
    """A task whose model has moved away from its reference."""
    asked = with_base(
        TrainingJob.of(Config(**{name: v if isinstance(v, int | float) else str(v) for name, v in flags.items()})),
        workspace,
    )
    corpus = asked.data.prepare(workspace)
    task = asked.task.for_data(Preview.of(corpus)).task.build(corpus)
    torch.manual_seed(1)
    for weight in trained(task.model.train()).values():
        weight.data += 0.03 * torch.randn_like(weight)
    return task


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def loss_and_gradients(task, share):
    task.model.zero_grad()
    losses = [task.loss(batch)[0] for batch in task.micro_batches(0, share)]
    sum(losses).backward()
    return sum(losses).detach(), {name: weight.grad for name, weight in trained(task.model).items()}


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_loss_and_gradients_are_those_of_trl(bases, data, workspace, tmp_path, kind):
    trl = pytest.importorskip("trl")
    import datasets
    import peft
    import transformers

    # trl would also score the line end that follows an answer's end token, which no model gets to write.
    (template := tmp_path / "t.jinja").write_text(TEMPLATE.replace("<|im_end|>\n{% endfor", "<|im_end|>{% endfor"))
    rows = [
        {"prompt": [{"role": "user", "content": row["prompt"]}]}
        | {
            side: [{"role": "assistant", "content": "the " * (n % 2) + row[side] * (1 + n)}]
            for side in ("chosen", "rejected")
        }
        for n, row in enumerate(preferences(6))
    ]
    flags = data | {"data": write_rows(tmp_path / "rows.jsonl", rows), "chat_template": template, "seq_len": 128}
    task = built(workspace, base=bases(), batch=6, beta=0.3, **flags | KINDS[kind])
    assert not any(task.pairs.sizes.losses(128)[lost] for lost in ("truncated", "dropped"))
    loss, gradients = loss_and_gradients(task, Share(6))

    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(bases()) for _ in range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases(), chat_template=template.read_text())
    lora = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear") if kind == "adapter" else None
    trainer = trl.DPOTrainer(
        model,
        None if lora else reference,
        trl.DPOConfig(str(tmp_path), beta=0.3, max_length=129, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=lora,
    )
    for name, weight in trained(task.model).items():
        model.get_parameter(name).data.copy_(weight)
    expected = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    expected.backward()
    assert abs(loss - math.log(2)) > 0.02
    torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=0)
    torch.testing.assert_close(gradients, {n: w.grad for n, w in trained(model).items()}, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("family", "changes", "paths"),
    [
        ("gpt2", {"resid_pdrop": 0.5, "attn_pdrop": 0.5}, (True, True)),
        ("gemma2", {"head_dim": 8, "sliding_window": 8}, (False, False)),
    ],
)
def test_gradients_do_not_depend_on_the_micro_batch(data, workspace, tmp_path, family, changes, paths):
    task = built(workspace, base=save_base(tmp_path / "base", family, **changes), batch=7, **data)
    assert (task.scorer.fused, task.scorer.packed) == paths
    whole = loss_and_gradients(task, Share(7))
    for share in (Share(2, padded=True), Share(7, tokens=50)):
        assert len(list(task.micro_batches(0, share))) > 2
        torch.testing.assert_close(loss_and_gradients(task, share), whole, rtol=1e-3, atol=1e-5)


def test_the_rows_of_untrained_tokens_get_the_gradient_of_the_plain_loss(bases, data, workspace, monkeypatch):
    monkeypatch.setattr("staticfire.models.causal.task.untrained_tokens", lambda *_: (1, 2))
    task = built(workspace, base=bases("qwen2"), batch=7, **data)
    fused = loss_and_gradients(task, Share(7))
    assert sum("trainable_tokens" in name and bool(values.any()) for name, values in fused[1].items()) == 2
    task.scorer.fused = False
    torch.testing.assert_close(fused, loss_and_gradients(task, Share(7)), rtol=1e-3, atol=1e-5)


def test_a_mixture_in_4_bits_is_its_own_reference_in_training_and_in_evaluate(data, workspace, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = save_base(tmp_path / "base", "mixtral", num_local_experts=4, hidden_size=64)
    flags = data | {"base": base, "load_in_4bit": True, "steps": 2, "lr": 0.003, "log_every": 1}
    metrics = stage("train_dpo", run="r", **flags).result["metrics"]
    first = json.loads((workspace.runs / "r/metrics.jsonl").read_text().splitlines()[0])
    assert first["dpo_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert abs(metrics["chosen_drift"]) > 0.1
    assert stage("evaluate", run="r").result["metrics"]["chosen_drift"] == pytest.approx(
        metrics["chosen_drift"], abs=1e-3
    )


def test_a_shared_prompt_is_read_once(bases, data, workspace):
    task = built(workspace, base=bases(), batch=10, **data)
    read = sorted(batch.positions for batch in task.micro_batches(0, Share(1)))
    # The token before an answer is read once, and no end token is read.
    assert read == sorted(task.pairs.sizes.kept_lengths(1024) - 1)


def interrupted_at(monkeypatch, *steps):
    advance = Trainer.advance

    def interrupted(trainer, *rest):
        advance(trainer, *rest)
        if trainer.step in steps:
            raise Stop("interrupted", "SIGINT", "Interrupted.")

    monkeypatch.setattr(Trainer, "advance", interrupted)


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_gives_the_same_bits_and_no_pair_meets_the_reference_again(bases, data, workspace, monkeypatch, kind):
    flags = data | KINDS[kind] | {"base": bases(), "steps": 6, "batch": 4, "micro_batch": 3, "lr": 0.003}
    flags |= {"lora_dropout": 0.1} if kind == "adapter" else {}
    whole, scored, nats = stage("train_dpo", run="whole", **flags).result, [], task_module.answer_nats

    def counting(scorer, batch):
        if isinstance(batch, task_module.TrainingPairs) and not torch.is_grad_enabled() and len(batch.places_P) > 1:
            scored.extend(batch.pairs_P.tolist())
        return nats(scorer, batch)

    monkeypatch.setattr(task_module, "answer_nats", counting)
    interrupted_at(monkeypatch, 1, 4)
    parts = [call("train_dpo", *arguments(run="parts", **flags)).result for _ in range(3)]
    assert [part["step"] for part in parts] == [1, 4, 6]
    assert len(scored) == 9, "the first micro-batch of each of the first pass's three steps"
    ours, theirs = (
        load_file(max((workspace.runs / run).glob("checkpoints/*/model.safetensors"))) for run in ("parts", "whole")
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert parts[2]["metrics"] == whole["metrics"]

    task = built(workspace, base=bases(), batch=10, **data | KINDS[kind])
    loss_and_gradients(task, Share(10))
    torch.testing.assert_close(ours["reference_nats"], task.buffers()["reference_nats"])


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_learns_its_pairs_and_every_stage_takes_it(bases, pairs_file, workspace, tmp_path, kind):
    stage("train_sft", run="sft", base=bases(), data=pairs_file, steps=2, lr=0.01)
    rows = write_rows(
        tmp_path / "rows.jsonl", [row | {"chosen": min(ANSWERS), "rejected": max(ANSWERS)} for row in preferences(80)]
    )
    flags = {"data": rows, "batch": 4, "lr": 0.003, "log_every": 1, "ckpt_every": 10} | KINDS[kind]
    result = stage("train_dpo", run="dpo", base="sft", **flags).result
    metrics, first = result["metrics"], json.loads((workspace.runs / "dpo/metrics.jsonl").read_text().splitlines()[0])
    assert (result["steps"], result["rows"]["rows"]) == (19, 76), "one pass"
    assert first["dpo_loss"] == pytest.approx(math.log(2), abs=1e-5), "the reference is the run that it continues"
    assert (metrics["preference_accuracy"], metrics["chosen_drift"] > 0 > metrics["rejected_drift"]) == (1, True)
    assert metrics["reward_margin"] == pytest.approx(0.1 * (metrics["chosen_drift"] - metrics["rejected_drift"]))
    assert "Held-out preference accuracy: 100.0%" in summary(result, "train_dpo")
    assert '"metric": "preference_accuracy"' in json.dumps(call("runs").result)

    evaluated = stage("evaluate", run="dpo").result
    shared = evaluated["metrics"].keys() & metrics.keys()
    assert len(shared) == 8
    assert {name: evaluated["metrics"][name] for name in shared} == pytest.approx(
        {n: metrics[n] for n in shared}, abs=1e-3
    )
    assert (
        0
        < stage("evaluate", run="dpo", checkpoint=10, data=rows).result["metrics"]["reward_margin"]
        < metrics["reward_margin"]
    )
    assert "--response-only" in refusal("evaluate", run="dpo", data=pairs_file)
    assert "Perplexity" in summary(stage("evaluate", run="dpo", data=pairs_file, response_only=True).result)
    assert call("report", "dpo", "--out", tmp_path / "report.html").status == 0
    assert all(
        title in (tmp_path / "report.html").read_text() for title in ("Held-out reward margin", "Chosen is likelier")
    )

    assert stage("generate", run="dpo", prompt="the", max_new_tokens=2, temperature=0).result["new_tokens"]
    stage("export", run="dpo", out=tmp_path / "export")
    exported = stage("evaluate", model=tmp_path / "export", data=rows).result
    assert "does not name its reference" in summary(exported)
    assert "reference_nats" not in "".join(
        name for file in (workspace.runs / "dpo/model").glob("*.safetensors") for name in load_file(file)
    )
    again = stage("train_dpo", base="dpo", data=rows, steps=1).result["metrics"]
    assert again["base_likelihood_accuracy"] == metrics["likelihood_accuracy"]


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_dry_run_shows_a_pair_and_counts_the_reference(bases, data, workspace, kind):
    ran = stage("train_dpo", dry_run=True, base=bases(), batch=5, **data | KINDS[kind])
    assert [row.split(",")[0] for row in ran.result["rows"]] == ["Chosen", "Rejected"]
    assert (ran.result["steps"], "shapes alone" in ran.stderr) == (2, False)

    ours, tuning = (
        with_base(TrainingJob.of(each(base=str(bases()), **KINDS[kind])), workspace).task
        for each in (Config, train_sft.Config)
    )
    ours, tuning = ours.workload(), tuning.workload()
    assert ours.flops_per_token - tuning.flops_per_token >= 2 * (tuning.hidden_parameters + 384 * 32)
    one_pair, two_rows = ours.memory(Layout(1), "cuda", 2), tuning.memory(Layout(2), "cuda", 2)
    assert one_pair.activations == two_rows.activations
    assert one_pair.weights - two_rows.weights == (kind == "all weights") * 2 * tuning.parameters
    assert ours.layout(2**33, "cuda", 2, RunFlags()).micro_batch == 16


@slow
def test_two_processes_train_what_one_does(bases, data):
    """In the second pass, a process has pairs that the other one gave to the reference."""
    flags = data | {"base": bases(), "steps": 6, "batch": 5, "micro_batch": 2, "lr": 0.003, "device": "cpu"}
    flags |= {"all_weights": True, "fsdp": True}
    two = finish(start("train_dpo", *arguments(run="two", processes=2, **flags)))
    assert "2 processes" in two.stderr
    assert two.result["metrics"] == pytest.approx(stage("train_dpo", **flags).result["metrics"], abs=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_learns_what_the_cpu_does_and_no_step_waits_for_it(bases, data, each_card, monkeypatch, kind):
    flags, advance = data | KINDS[kind] | {"base": bases(), "steps": 8, "batch": 4, "lr": 0.001}, Trainer.advance
    expected = stage("train_dpo", run="cpu", device="cpu", **flags).result["metrics"]

    def watched(trainer, *rest):
        torch.cuda.set_sync_debug_mode("error" if trainer.step else "default")
        try:
            advance(trainer, *rest)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Trainer, "advance", watched)
    monkeypatch.setattr("staticfire.engine.optimizer._FIRST", 2.0**12)
    ran = stage("train_dpo", run="cuda", device="cuda", **flags)
    assert f"Training on {choose_hardware('cuda', 'auto')}" in ran.stderr
    assert not any(word in ran.stderr for word in ("DOES NOT WORK", "Padding the rows", "plain loss"))
    for metrics in (ran.result["metrics"], stage("evaluate", run="cuda", device="cuda").result["metrics"]):
        for name in ("dpo_val_loss", "chosen_drift", "rejected_drift"):
            assert metrics[name] == pytest.approx(expected[name], rel=0.05, abs=0.1 * ("drift" in name))
