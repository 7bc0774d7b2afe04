"""Budgets, every container's dollars, watching and sweeps, through the stand-in for Modal."""

# ruff: noqa: F811 - `cloud` is a fixture
import json
import signal

import pytest

from staticfire.costs.ledger import USES_FILE, Ledger
from tests.cloud.test_modal import GPU, billed, cloud, failure_of, launch, result_of, training_container  # noqa: F401
from tests.running import ROOT, arguments, training, wait_for
from tests.sweeps.test_sweep import sweep

pytestmark = pytest.mark.slow


def command(cloud, *words):
    out, err = cloud.start(*words, "--json", cwd=ROOT, program="staticfire").communicate(timeout=300)
    assert "Traceback" not in err, err
    return json.loads(out) | {"stderr": err}


def spent(cloud):
    wait_for(cloud.idle)
    return sum(billed([container]) * container.seconds for container in cloud.containers)


def test_a_budget_run_finishes_within_its_money_after_a_preemption(cloud, text_file):
    client = launch(cloud, *training(text_file, run="r", gpu="L4", budget=0.065, epochs=10_000))
    training_container(cloud, beyond_step=50).preempt()
    result = result_of(cloud, client)
    ledger = Ledger.read(cloud.volume("runs") / "r")
    assert result["status"] == "finished", result
    assert spent(cloud) <= ledger.usd() <= 0.065
    assert result["usd"] == pytest.approx(ledger.usd(), abs=1e-5)
    assert [charge.purpose for charge in ledger.charges] == ["train_diffusion: prepare"]


def test_a_run_is_watched_stopped_used_billed_and_removed_from_another_laptop(cloud, text_file):
    cloud.rates["gpu_hour_cost_l4"], cloud.billed_for_each_app = "3.6", "0.25"
    client = launch(cloud, *training(text_file, run="r", steps=100_000, ckpt_every=20, max_usd=5))
    training_container(cloud, beyond_step=60)
    (run,) = command(cloud, "runs")["runs"]
    assert (run["status"], run["dashboard"]) == ("running", f"https://modal.com/id/{cloud.started(GPU)[0].call_id}")
    assert "is running" in command(cloud, "rm", "r", "--yes")["error"]
    assert command(cloud, "stop", "r")["run_status"] == "paused"
    paused = result_of(cloud, client)
    assert f"Run r paused at step {paused['step']:,}" in command(cloud, "logs", "r")["log"]
    (attempt,) = Ledger.read(cloud.volume("runs") / "r").attempts
    assert 0.001 < attempt.usd_per_second < 0.0011, "the live rate must reach the container"

    generated = result_of(cloud, launch(cloud, "generate", *arguments(run="r", prompt="the", max_new_tokens=3)))
    assert f"checkpoint of step {paused['step']:,}" in cloud.started("use_on_gpu")[0].log
    uses = Ledger.read(cloud.volume("runs") / "r", USES_FILE)
    assert [charge.purpose for charge in uses.charges] == ["generate: prepare", "generate: use-0"]
    assert generated["usd"] == pytest.approx(uses.usd(), abs=1e-5)
    (run,) = command(cloud, "runs")["runs"]
    assert (run["usd"], run["billed_usd"]) == pytest.approx((paused["usd"] + generated["usd"], 0.5), abs=1e-4)

    child = launch(
        cloud, "train_diffusion", *arguments(data=text_file, base="r", run="c", steps=1, batch=2, eval_tokens=64)
    )
    assert result_of(cloud, child)["status"] == "finished"
    assert "needed by c" in command(cloud, "rm", "r", "--yes")["error"]
    assert command(cloud, "rm", "r", "c", "--yes")["freed_bytes"] > 100_000
    assert not [*cloud.volume("runs").iterdir(), *cloud.volume("cache").glob("models/*")]


def test_a_command_without_a_run_is_counted_and_missing_rates_are_named(cloud, text_file):
    del cloud.rates["gpu_hour_cost_b200"]
    client = launch(cloud, "prepare_data", "--data", text_file, "--vocab-size", 300)
    usd = result_of(cloud, client)["usd"]
    listing = command(cloud, "runs")
    assert (listing["runs"], listing["other_usd"]) == ([], pytest.approx(usd))
    assert spent(cloud) <= usd
    priced = command(cloud, *training(text_file, dry_run=True, steps=2))
    assert ("live from Modal" in priced["prices_date"], "no price for B200" in priced["stderr"]) == (True, True)


def test_a_container_without_a_gpu_is_killed_when_its_money_is_gone(cloud, text_file):
    cloud.paid_seconds = 8
    client = launch(cloud, "prepare_data", "--data", text_file, "--max-usd", 0.05)
    container = wait_for(lambda: cloud.started("prepare_on_cpu"))[0]
    wait_for(lambda: "Training a tokenizer" in container.log)
    container.signal(signal.SIGSTOP)
    assert "reached --max-usd" in failure_of(client)
    assert "its watchdog killed it" in container.log


def test_a_sweeps_trials_run_side_by_side_under_one_cap_and_survive_preemptions(cloud, text_file):
    client = launch(cloud, *sweep(text_file, vary="lr=1e-6,1e-5,0.01", max_usd=0.5, parallel=3))
    wait_for(lambda: sum(container.running for container in cloud.started(GPU)) == 3)
    cloud.started("conduct")[0].preempt(grace_seconds=1)
    result = result_of(cloud, client)
    assert (result["status"], result["best"]) == ("finished", "s-trial-03")
    assert (len(cloud.started(GPU)), len(cloud.started("prepare_on_cpu"))) == (5, 1)
    first = [
        job["flags"]["max_usd"] for job in cloud.jobs() if job["stage"] == "train_diffusion" and not job.get("leg")
    ]
    assert 0.49 < sum(first) + Ledger.read(cloud.volume("runs") / "s").usd() <= 0.5 + 1e-9
    assert spent(cloud) <= result["usd"] <= 0.5
