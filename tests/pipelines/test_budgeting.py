"""One budget over all steps, on a simulated Modal."""

import statistics

import pytest

from staticfire.config.console import hushed
from staticfire.costs.prices import Prices
from staticfire.pipelines.budgeting import needed_usd
from staticfire.pipelines.planning import Planner
from staticfire.pipelines.spec import PipelineSpec
from tests.pipelines.files import CHAT, EXPORT, SCORE, write_pipeline
from tests.standins.simulated_pipeline import SimulatedPipeline

AUTO = {"name": "pre", "stage": "train_diffusion", "data": "notes.txt", "size": "auto"}
FIXED = AUTO | {"size": "small", "tokens": "200M"}
TUNE = CHAT | {"steps": 20_000}


def plans(folder, workspace):
    """Chains with and without a step that takes the rest, from 1.2 times the least budget upwards."""
    for steps in (
        [AUTO, CHAT, EXPORT],
        [AUTO, TUNE, SCORE, EXPORT],
        [FIXED, TUNE, SCORE],
        [AUTO, TUNE | {"gpu": "H100"}],
    ):
        planner = Planner(PipelineSpec.read(write_pipeline(folder, *steps)), workspace, True, Prices())
        least = needed_usd(planner.plan(20, None).steps, rented=True)
        yield from (planner.plan(round(least * times, 2), None) for times in (1.2, 2, 4, 10, 40))


@pytest.mark.slow
def test_no_pass_exceeds_its_budget_and_nearly_all_finish(tmp_path, workspace, monkeypatch):
    outcomes = []
    with hushed():
        for number, plan in enumerate(list(plans(tmp_path, workspace))):
            for seed in range(10 * number, 10 * number + 10):
                home = tmp_path / str(seed)
                plan = plan.model_copy(update={"runs_folder": str(home / "runs")})
                result = (cloud := SimulatedPipeline(seed, plan, home, monkeypatch)).run()
                assert max(cloud.billed, result.get("usd", 0)) <= plan.budget, seed
                assert cloud.billed <= result.get("usd", plan.budget), seed
                outcomes.append((result["status"] == "finished", plan, result.get("usd", 0) / plan.budget))
    shares = [share for done, plan, share in outcomes if done and plan.steps[0].estimate.flexible and plan.budget >= 1]
    print(
        sum(done for done, *_ in outcomes),
        "of",
        len(outcomes),
        "finished, using",
        statistics.median(shares),
        min(shares),
    )
    assert (len(outcomes), sum(done for done, *_ in outcomes) >= 190) == (200, True)
    assert statistics.median(shares) > 0.85
