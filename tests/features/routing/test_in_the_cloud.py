"""A router on Modal and on Kaggle, through their real clients and the stand-ins."""

import pytest

from tests.bases import stage
from tests.campaigns import campaign, kaggle, write_campaign
from tests.cloud.test_modal import cloud, launch, result_of
from tests.cloud.test_modal_stages import gpu_of, remote
from tests.features.routing.encoders import routes, write_sheet
from tests.features.routing.test_notes import NEW_NOTE, write_notes
from tests.running import QUICK, SMALL_MODEL, arguments, logged_steps, wait_for

__all__ = ["cloud", "kaggle"]


@pytest.mark.slow
def test_a_router_of_notes_trains_on_a_gpu_is_updated_without_one_and_routes(cloud, encoder, tmp_path):
    flags = {"documents": write_notes(tmp_path / "notes"), "encoder": encoder}
    run = remote(cloud, "train_router", **flags)["run"]
    (tmp_path / "notes" / "turbines.md").write_text(NEW_NOTE)
    updated = remote(cloud, "train_router", **flags)
    assert (updated["run"], updated["notes"]["added"]) == (run, ["turbines"])
    assert gpu_of(cloud, "train_router_on_gpu") == "L4"
    assert remote(cloud, "route", run=run, query="the turbine spins")["slug"] == "turbines"
    test = write_sheet(tmp_path / "test.csv", [row for row in routes(3, seed=1) if row[1] == "valve"])
    assert remote(cloud, "evaluate", run=run, data=test)["metrics"]["hit_at_1"] == 1
    assert (cloud.volume("runs") / run / "evaluations.json").exists()


@pytest.mark.slow
def test_a_preempted_encoder_ends_as_a_local_one_under_its_cap(cloud, encoder, tmp_path):
    recipe = {"data": write_sheet(tmp_path / "a.csv", routes(12)), "encoder": encoder, "run": "r", "steps": 200}
    recipe |= {"log_every": 2}
    client = launch(cloud, "train_router", *arguments(**recipe, max_usd=0.5))
    container = wait_for(lambda: cloud.started("train_router_on_gpu"))[0]
    wait_for(lambda: logged_steps(container.views["vo-staticfire-runs"].folder / "r"))
    container.preempt()
    result = result_of(cloud, client)
    assert "Resuming from step" in (cloud.volume("runs") / "r" / "log.txt").read_text()
    assert (result["metrics"], result["usd"] < 0.5) == (stage("train_router", **recipe).result["metrics"], True)


@pytest.mark.slow
def test_an_encoder_and_a_language_model_train_on_one_of_kaggles_gpus(kaggle, encoder, bases, tmp_path):
    from kaggle import api

    api.authenticate()
    flags = dict.fromkeys(SMALL_MODEL | QUICK) | {"encoder": encoder, "base": bases()}
    data = write_sheet(tmp_path / "a.csv", routes(12))
    file = write_campaign(tmp_path, data, 20, flags, stage="train_router", platforms=[{"kind": "kaggle"}])
    assert campaign("tick", file).result["status"] == "running"
    (kernel,) = kaggle.pushed
    assert all(part in kernel.request["text"] for part in ('"processes": 1', "sentence-transformers==", "onnx=="))
    kernel.process.wait()
    assert campaign("tick", file).result["status"] == "finished"
