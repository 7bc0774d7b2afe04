"""A router through the real `modal` command and the stand-in."""

import pytest

from tests.jobs.test_modal import cloud
from tests.jobs.test_modal_stages import gpu_of, remote
from tests.routing.encoders import routes, write_sheet
from tests.routing.test_notes import NEW_NOTE, write_notes

__all__ = ["cloud"]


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
