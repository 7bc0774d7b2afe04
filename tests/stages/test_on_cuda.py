"""Every stage with --device cuda, against the same command on the CPU. A new stage gets a row or a test here."""

import importlib.util

import pytest
import torch

import staticfire
from staticfire.engine import optimizer as loss_scale
from staticfire.engine.hardware import choose_hardware
from staticfire.engine.stopping import Stop
from staticfire.engine.task import OnPolicy
from staticfire.engine.trainer import Trainer
from staticfire.models.decoding.kv_cache import StaticCache
from staticfire.train import training
from tests.bases import save_base, stage
from tests.features.rewards.test_train_grpo import reward_flags
from tests.features.routing.encoders import routes, save_encoder, write_sheet
from tests.running import SMALL_MODEL, arguments, call
from tests.standins.simulated_cuda import plugged_in
from tests.tasks import write_task

pytestmark = pytest.mark.gpu

STEPS = 20
COMMON = {"steps": STEPS, "eval_tokens": 400}


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"this needs {package}")


@pytest.fixture(scope="module")
def commands(text_file, pairs_file, bases, system, scheduler_base, tmp_path_factory):
    """A stage, its flags, and the held-out figure to compare."""
    folder = tmp_path_factory.mktemp("cuda")
    hybrid, on_text = {"data": text_file} | SMALL_MODEL, {"data": text_file, "seq_len": 32, "batch": 4}
    tuning, scheduling = {"data": pairs_file, "lr": 0.003}, {"data": system, "base": scheduler_base, "batch": 4}
    experts = save_base(folder / "experts", "mixtral", num_local_experts=4)
    teacher = save_base(folder / "teacher", num_hidden_layers=3)
    router = {"data": write_sheet(folder / "routes.csv", routes(30)), "base": bases(), "lr": 0.003}
    drafter = {"data": pairs_file, "base": bases(), "limit": 12, "max_new_tokens": 4, "d_model": 32, "block_size": 2}
    # The warm start must converge. At higher rates its loss spikes, and rounding decides which answer it ends on.
    warm_start = {"steps": 2, "warm_rows": 200, "warm_epochs": 3, "warm_lr": 0.005, "max_new_tokens": 6}
    return {
        "hybrid": ("train_diffusion", hybrid | {"full_sequence": True}, "diffusion_val_loss"),
        "blocks": ("train_diffusion", hybrid | {"block_size": 4, "grad_ckpt": True}, "diffusion_val_loss"),
        "low memory": ("train_diffusion", hybrid | {"low_memory": True, "micro_batch": 3}, "ar_val_loss"),
        "hybrid LoRA": ("train_diffusion", tuning | {"base": bases("qwen2"), "lora_rank": 4}, "ar_val_loss"),
        "lm": ("train_lm", on_text | {"base": bases("gpt2")}, "ar_val_loss"),
        "lm, from scratch": ("train_lm", on_text | {"architecture": bases()}, "ar_val_loss"),
        "sft": ("train_sft", tuning | {"base": bases()}, "ar_val_loss"),
        "sft, recomputed": ("train_sft", tuning | {"base": bases("qwen2"), "grad_ckpt": True}, "ar_val_loss"),
        "sft, all weights": ("train_sft", tuning | {"base": bases(), "all_weights": True}, "ar_val_loss"),
        "sft, experts": ("train_sft", tuning | {"base": experts}, "ar_val_loss"),
        "drafter": ("train_drafter", drafter, "val_draft_loss"),
        "distill": ("train_distill", tuning | {"base": bases(), "teacher": teacher, "max_new_tokens": 4}, "val_loss"),
        "custom": ("train_custom", {"task": write_task(folder / "task"), "no_norm": True, "lr": 0.003}, "val_loss"),
        "router": ("train_router", router, "ar_val_loss"),
        "world model": ("train_world_model", scheduling | {"lr": 0.003}, "ar_val_loss"),
        "strategist": ("train_strategist", scheduling | warm_start, "val_reward"),
    }


@pytest.fixture(scope="module")
def on_cpu(commands, tmp_path_factory):
    """The result of a command on the CPU, which every card is compared with."""
    home, results = tmp_path_factory.mktemp("on-cpu"), {}

    def result(command):
        if command not in results:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("STATICFIRE_HOME", str(home))
                name, flags, _ = commands[command]
                results[command] = stage(name, device="cpu", **COMMON | flags).result
        return results[command]

    return result


@pytest.fixture(autouse=True)
def settled_loss_scale(monkeypatch):
    """A step that fp16 skips while its scale settles would be a twentieth of these runs."""
    monkeypatch.setattr(loss_scale, "_FIRST", 2.0**12)


@pytest.fixture
def steps_never_wait(monkeypatch):
    """From a trainer's second step on, since the first one compares the fast kernels with the plain ones."""
    advance, warm = Trainer.advance, set()

    def watched(trainer, *rest):
        # GRPO reads each token that it samples, and transformers counts each expert's tokens on the host.
        waits = isinstance(trainer.task, OnPolicy) or any("expert" in name for name in trainer.task.model.state_dict())
        torch.cuda.set_sync_debug_mode("error" if trainer in warm and not waits else "default")
        try:
            advance(trainer, *rest)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        warm.add(trainer)

    monkeypatch.setattr(Trainer, "advance", watched)


@pytest.mark.parametrize(
    "command",
    [
        *("hybrid", "blocks", "low memory", "hybrid LoRA", "lm", "lm, from scratch"),
        *("sft", "sft, recomputed", "sft, all weights", "sft, experts", "custom", "drafter", "distill"),
        pytest.param("router", marks=needs("sklearn")),
        pytest.param("world model", marks=needs("sklearn")),
        pytest.param("strategist", marks=needs("sklearn")),
    ],
)
def test_a_training_stage_learns_what_it_does_on_the_cpu(commands, on_cpu, each_card, steps_never_wait, command):
    (name, flags, figure), expected = commands[command], on_cpu(command)
    ran = stage(name, device="cuda", **COMMON | flags)
    assert f"Training on {choose_hardware('cuda', 'auto')}" in ran.stderr
    assert not any(word in ran.stderr for word in ("DOES NOT WORK", "Padding the rows", "plain loss", "Out of memory"))
    assert ran.result["metrics"][figure] == pytest.approx(expected["metrics"][figure], rel=0.02), ran.stderr
    assert ran.result["metrics"].keys() >= expected["metrics"].keys()
    assert expected["metrics"].get("val_valid", 1) == 1, "answers that do not parse would all have one reward"


def test_grpo_learns_a_users_reward_and_is_marked_as_on_the_cpu(scheduler_base, tmp_path, each_card):
    flags = reward_flags(tmp_path, scheduler_base) | {"steps": 8, "lr": 0.02, "generations": 16, "temperature": 2}
    ran = stage("train_grpo", device="cuda", run="r", beta=0.01, **flags)
    assert (ran.result["metrics"]["kl"] > 0, ran.result["metrics"]["reward"] > 0.2) == (True, True)
    marks = [stage("evaluate", run="r", device=device).result["metrics"] for device in ("cpu", "cuda")]
    assert marks[0] == marks[1]


def test_a_sweep_picks_the_cpus_winner_and_its_paused_trials_can_be_used(commands, each_card, steps_never_wait):
    flags = {name: value for name, value in commands["sft"][1].items() if name != "lr"} | COMMON
    result = stage("sweep", stage="train_sft", vary="lr=1e-6,1e-5,0.003", device="cuda", run="s", **flags).result
    assert (result["best"], result["trials"][-1]["status"]) == ("s-trial-03", "dropped")
    stage("generate", run=result["trials"][-1]["run"], prompt="the", max_new_tokens=2, device="cuda")


def test_a_budget_is_paced_without_reading_the_device(commands, steps_never_wait):
    assert (
        stage("train_diffusion", device="cuda", gpu="L4", budget=1, **COMMON | commands["hybrid"][1]).result["step"]
        == STEPS
    )


@pytest.mark.parametrize("command", ["blocks", "sft"])
def test_a_run_moves_from_the_cpu_to_cuda_and_back(commands, on_cpu, each_card, monkeypatch, command):
    (name, flags, figure), expected, advance = commands[command], on_cpu(command), Trainer.advance

    def interrupted_twice(trainer, *rest):
        advance(trainer, *rest)
        if trainer.step in (5, 15):
            raise Stop("interrupted", "SIGINT", "Interrupted.")

    monkeypatch.setattr(Trainer, "advance", interrupted_twice)
    parts = [call(name, *arguments(run="r", device=device, **COMMON | flags)) for device in ("cpu", "cuda", "cpu")]
    assert [part.result["step"] for part in parts] == [5, 15, STEPS]
    assert ("Resuming from step 5" in parts[1].stderr, "Training on cuda" in parts[1].stderr) == (True, True)
    assert parts[2].result["metrics"][figure] == pytest.approx(expected["metrics"][figure], rel=0.02)


@pytest.mark.parametrize("command", ["hybrid", "sft"])
def test_a_timed_run_frees_the_model_that_it_measured_before_it_loads_its_own(commands, monkeypatch, command):
    (name, flags, _), held, initialise = commands[command], [], Trainer.__init__

    def watched(*arguments):
        initialise(*arguments)
        held.append(torch.cuda.memory_allocated())

    monkeypatch.setattr(Trainer, "__init__", watched)
    monkeypatch.setattr(training, "timed_steps", lambda *_: 2)
    assert stage(name, device="cuda", hours=1, no_compile=True, eval_tokens=400, **flags).result["step"] == 2
    assert held == [held[0]] * 2 or not plugged_in()  # a real card also keeps cuBLAS's workspaces


@pytest.mark.parametrize(
    ("command", "mode"),
    [("hybrid", "ar"), ("hybrid", "diffusion"), ("blocks", "diffusion"), ("blocks", "speculative"), ("sft", "ar")],
)
def test_generate_writes_the_cpus_text_in_fp32_and_works_in_16_bits(on_cpu, each_card, command, mode):
    flags = {"model": on_cpu(command)["model"], "prompt": "the valve", "mode": mode, "max_new_tokens": 8}
    greedy = flags | {"temperature": 0, "precision": "fp32"}
    expected, exact = (stage("generate", device=device, **greedy).result for device in ("cpu", "cuda"))
    assert exact["text"] == expected["text"]
    assert stage("generate", device="cuda", **flags).result["new_tokens"] > 0


@pytest.mark.parametrize("command", ["blocks", "hybrid LoRA", "lm", "sft", "sft, experts"])
def test_evaluate_gives_the_cpus_figures(commands, on_cpu, each_card, command):
    flags = {"model": on_cpu(command)["model"], "data": commands[command][1]["data"], "eval_tokens": 400}
    expected = stage("evaluate", device="cpu", **flags).result["metrics"]
    for precision, tolerance in [("fp32", 1e-3), ("auto", 0.02)]:
        found = stage("evaluate", device="cuda", precision=precision, **flags).result["metrics"]
        losses = [name for name in expected if name.endswith("_loss")]
        assert [found[name] for name in losses] == pytest.approx([expected[name] for name in losses], rel=tolerance)
        assert losses


@needs("sklearn")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("auto", 0.03)])
def test_a_router_routes_and_is_evaluated_as_on_the_cpu(commands, on_cpu, each_card, precision, tolerance):
    model, on_card = on_cpu("router")["model"], {"device": "cuda", "precision": precision}
    for name, flags in [("route", {"query": "a rocket slowly"}), ("evaluate", {"data": commands["router"][1]["data"]})]:
        expected, found = (stage(name, model=model, **flags, **where).result for where in ({"device": "cpu"}, on_card))
        if name == "route":
            expected, found = ({each["slug"]: each["score"] for each in r["routes"]} for r in (expected, found))
        else:
            expected, found = ({"hits": r["metrics"]["hit_at_1"]} for r in (expected, found))
        assert found == pytest.approx(expected, abs=tolerance)


@needs("sentence_transformers")
@needs("onnxruntime")
def test_a_routers_encoder_learns_and_routes_as_on_the_cpu(tmp_path):
    """Its steps may wait: transformers reads a bidirectional mask on the host."""
    flags = {"data": write_sheet(tmp_path / "a.csv", routes(30)), "encoder": save_encoder(tmp_path / "encoder")}
    losses, scores = [], []
    for device, own in [("cpu", {}), ("cuda", {"micro_batch": 5, "grad_ckpt": True})]:
        losses += [stage("train_router", run=device, device=device, steps=4, **flags, **own).result["metrics"]]
        scores += [stage("route", run="cuda" if scores else "cpu", query="a rocket slowly", device=device).result]
    assert losses[1]["encoder_val_loss"] == pytest.approx(losses[0]["encoder_val_loss"], rel=0.02)
    assert scores[1]["routes"][0] == {
        "slug": "pump_stops",
        "score": pytest.approx(scores[0]["routes"][0]["score"], 0.03),
    }


@needs("sklearn")
@pytest.mark.parametrize(("command", "figure"), [("world model", "parse_rate"), ("strategist", "valid")])
def test_the_schedulers_models_are_evaluated_as_on_the_cpu(system, on_cpu, each_card, command, figure):
    flags = {"model": on_cpu(command)["model"], "data": system, "eval_rows": 5}
    expected = stage("evaluate", device="cpu", **flags).result["metrics"]
    assert stage("evaluate", device="cuda", **flags).result["metrics"] == pytest.approx(expected, abs=1e-3)
    assert stage("evaluate", device="cuda", precision="auto", **flags).result["metrics"][figure] == expected[figure]


@pytest.mark.parametrize("command", ["blocks", "sft"])
def test_a_loaded_model_writes_with_16_bit_weights_and_cache(on_cpu, each_card, monkeypatch, command):
    types, write, folder = set(), StaticCache.write, on_cpu(command)["model"]

    def watched(cache, *arguments):
        types.add((stored := write(cache, *arguments)).dtype)
        return stored

    monkeypatch.setattr(StaticCache, "write", watched)
    model, dtype = staticfire.load(folder, device="cuda"), choose_hardware("cuda", "auto").dtype
    assert model.generate("the valve", max_new_tokens=4).new_tokens > 0
    assert (types, model.prepared_network.head_VD.dtype) == ({dtype}, dtype)
