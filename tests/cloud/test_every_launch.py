"""Every stage's launch has a finite worst cost, and gets only the secrets that it needs."""

# ruff: noqa: F811 - `cloud` is a fixture
import json
import shutil
import time

import pytest

from staticfire.cloud.stage import all_stages
from staticfire.costs.ledger import Ledger
from staticfire.costs.prices import CONDUCTOR_HOST, Prices
from staticfire.train.limits import DEFAULT_MAX_USD
from tests.bases import write_rows
from tests.cloud.test_modal import cloud, failure_of, launch, result_of  # noqa: F401
from tests.cloud.test_modal_money import command
from tests.features.routing.encoders import routes, write_sheet
from tests.features.scripts.test_run_script import script  # noqa: F401
from tests.pipelines.files import PRE, write_pipeline
from tests.running import SMALL_MODEL, arguments, prose, train, training
from tests.tasks import write_task

pytestmark = pytest.mark.slow
LOGINS = {"HF_TOKEN": "hub-" + "token", "WANDB_API_KEY": "wandb-" + "key"}
KEY = "b4d" * 9


def test_every_stage_is_capped_and_gets_no_login(
    cloud, text_file, pairs_file, bases, system, scheduler_base, script, tmp_path, workspace
):
    tuning = {"data": pairs_file, "base": bases()}
    scheduling = {"data": system, "base": scheduler_base}
    pairs = [{"prompt": f"q{number}", "chosen": "a", "rejected": "b"} for number in range(30)]
    flags = {
        "evaluate": {"model": bases(), "data": text_file},
        "export": {"run": "r"},
        "generate": {"model": bases()},
        "pipeline": {"file": write_pipeline(tmp_path / "pipeline", PRE)},
        "prepare_data": {"data": text_file},
        "route": {"model": bases(), "query": "a"},
        "run_script": {"script": script("")},
        "serve": {"model": bases()},
        "sweep": {"data": text_file, "vary": "lr=0.1,0.01", "steps": 5} | SMALL_MODEL,
        "train_custom": {"task": write_task(tmp_path / "task")},
        "train_diffusion": SMALL_MODEL,
        "train_distill": tuning | {"teacher": bases(), "max_new_tokens": 8},
        "train_dpo": tuning | {"data": write_rows(tmp_path / "pairs.jsonl", pairs)},
        "train_drafter": tuning | {"max_new_tokens": 8},
        "train_grpo": tuning | {"reward": "exact"},
        "train_lm": tuning | {"data": text_file},
        "train_router": tuning | {"data": write_sheet(tmp_path / "routes.csv", routes(30))},
        "train_scheduler": scheduling,
        "train_sft": tuning,
        "train_strategist": scheduling,
        "train_world_model": scheduling,
    }
    assert flags.keys() == {name for name, stage in all_stages().items() if stage.runs_on_modal}
    train(text_file, run="r", steps=1)
    shutil.move(workspace.runs / "r", cloud.volume("runs") / "r")
    cloud.only_conductors = True
    longest = DEFAULT_MAX_USD / Prices().host_usd_per_second(CONDUCTOR_HOST)
    for name, own in flags.items():
        before = len(cloud.jobs())
        output = failure_of(launch(cloud, name, *arguments(**own), env=LOGINS))
        assert len(cloud.jobs()) >= before + 2, output
        assert cloud.jobs()[before + 1]["paid_until"] < time.time() + longest, name
    assert not [request for _, request, _ in cloud.requests if any(login in str(request) for login in LOGINS.values())]


def test_a_script_gets_the_secrets_that_it_asks_for_and_its_key_is_stored_nowhere(cloud, script):
    path = script(
        "print(sys.argv)\n(folder / 'got').write_text(str([len(sys.argv[2]), *map(os.getenv, ('HF_TOKEN', 'MINE'))]))"
    )
    cloud.secrets["mine"] = {"MINE": "x"}
    words = arguments(script=path, run="r", args=f"--api-key {KEY}", device="cpu", hub_token=True)
    assert "no secret 'other'" in failure_of(launch(cloud, "run_script", *words, "--secret", "other"))
    result_of(cloud, launch(cloud, "run_script", *words, "--secret", "mine", env=LOGINS))
    got = (cloud.volume("runs") / "r" / "script" / "files" / "got").read_text()
    assert got == str([len(KEY), LOGINS["HF_TOKEN"], "x"])
    assert {name for name, request, _ in cloud.requests if KEY in str(request)} == {"SecretGetOrCreate"}
    stored = b"".join(path.read_bytes() for path in cloud.folder.glob("volumes/**/*") if path.is_file())
    assert KEY not in cloud.logs() + stored.decode(errors="replace")


def test_a_run_keeps_its_cap_and_its_packed_data_until_it_is_removed(cloud, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    for number in range(210):
        (notes / f"{number}.txt").write_text(prose(200, number))
    words = training(notes, run="r", steps=4, max_usd=0.3, gpu="T4", pause_at=0.5)
    assert result_of(cloud, launch(cloud, *words))["status"] == "paused"
    assert command(cloud, "clean", "--yes")["removed"] == []
    assert result_of(cloud, launch(cloud, "train_diffusion", "--run", "r"))["status"] == "finished"
    assert {job["flags"]["max_usd"] for job in cloud.jobs()} == {0.3}
    assert {attempt.gpu for attempt in Ledger.read(cloud.volume("runs") / "r").attempts} == {"T4"}
    assert len([path for path in cloud.volume("data").rglob("*") if path.is_file()]) < 20
    assert json.loads((cloud.volume("runs") / "r" / "config.json").read_text())["limits"]["max_usd"] == 0.3

    command(cloud, "rm", "r", "--yes")
    assert len(command(cloud, "clean", "--yes")["removed"]) == 2
    assert not [path for path in cloud.volume("data").rglob("*") if path.is_file()]
