"""Large data at its real sizes: from the Hub's stand-in, over Modal's, and in a campaign."""

import functools
import json
import shutil

import pytest

from staticfire.campaign.state import State
from staticfire.data.corpus.folder import Corpus
from tests.campaigns import write_campaign
from tests.cloud.test_modal import billed, cloud, failure_of, launch, result_of  # noqa: F401
from tests.data.test_readers import parquet
from tests.running import finish, prose, start, training, wait_for, weights
from tests.standins.hub_server import Repo

pytestmark = pytest.mark.slow


@functools.cache
def documents():
    lines = prose(1_000_000).splitlines()
    return ["\n".join(lines[at : at + 20]) for at in range(0, len(lines), 20)]


def megabytes(count, first=0):
    """Documents that all differ."""
    return [text.replace(".\n", f"-{copy}.\n") for copy in range(first, first + count) for text in documents()]


def publish(hub, ending, files, each):
    def content(rows):
        return (
            parquet({"text": rows})
            if ending == "parquet"
            else "\n".join(json.dumps({"text": t}) for t in rows).encode()
        )

    named = {f"data/train-{n:05}.{ending}": content(megabytes(each, n * each)) for n in range(files)}
    hub.repos["me/web"] = Repo(commits=[named])
    return sum(map(len, named.values()))


def tokens_of(folder):
    return (stream := Corpus.open(folder).stream("train")).read(0, len(stream)).tobytes()


@pytest.mark.parametrize(("ending", "files"), [("parquet", 1), ("jsonl", 10)])
def test_a_million_tokens_of_fifty_fetch_under_a_tenth(hub, workspace, ending, files):
    size = publish(hub, ending, files, 130 // files)
    flags = {"tokens": "1M", "vocab_size": 320, "batch": 64, "seq_len": 128, "run": "r", "hours": 0.0003}
    ran = finish(start(*training("hf:me/web", **flags)))
    record = json.loads((workspace.runs / "r" / "config.json").read_text())
    print(f"{hub.bytes_sent / size:.1%} of {size:,} bytes and {record['train_tokens']:,} tokens")
    assert ran.status == 0 and record["sources"][0]["reads"][0][1] >= 1e6 and record["train_tokens"] >= 50e6
    assert hub.bytes_sent < size / 10


def test_a_killed_preparation_goes_on_at_the_commit_that_it_began_with(hub, workspace):
    publish(hub, "jsonl", 1, 11)
    assert finish(start(*training("hf:me/web", run="r", steps=1))).status == 0
    hub.repos["me/web"].commits.append({"data/train-00000.jsonl": b'{"text": "new"}'})
    words = ["train_diffusion", "--run", "r", "--tokens", "5M", "--workers", 1, "--hours", 0.0002]
    process = start(*words)
    wait_for(lambda: list(workspace.data.glob("*.unfinished/piece_*.json")))
    process.kill()
    process.communicate(timeout=20)  # which its worker would hold up, if that lived on
    again = finish(start(*words)).stderr
    assert "Going on after the" in again and "more tokens of hf:me/web@" in again


def test_containers_give_the_local_tokens_and_are_charged(cloud, hub, workspace, tmp_path):  # noqa: F811
    publish(hub, "parquet", 3, 3)
    (tmp_path / "notes").mkdir()
    for name in ("a", "b"):
        (tmp_path / "notes" / f"{name}.txt").write_text(prose(9000, seed=ord(name)))
    words = ["prepare_data", "--data", "hf:me/web", "--data", tmp_path / "notes/*.txt", "--vocab-size", 300]
    result = result_of(cloud, launch(cloud, *words, "--workers", 2, "--max-usd", 1))
    assert len(cloud.started("tokenize_on_cpu")) > 1 and "in 2 containers" in cloud.started("prepare_on_cpu")[0].log
    local = finish(start(*words)).result
    assert result["fingerprint"] == local["fingerprint"] and result["train_tokens"] == local["train_tokens"] > 4e6
    assert tokens_of(cloud.volume("data") / result["data"]) == tokens_of(workspace.data / local["data"])
    used = sum(billed([each]) * each.seconds for each in cloud.containers if each.name != "conduct")
    assert used < result["usd"] < 1

    flags = training(result["data"], run="r", steps=5)
    result_of(cloud, launch(cloud, *flags))
    finish(start(*training(local["data"], run="r", steps=5)))
    assert weights(cloud.volume("runs") / "r") == weights(workspace.runs / "r")


def test_the_cron_starts_the_preparation_and_returns(cloud, hub, tmp_path):  # noqa: F811
    from tests.campaign.test_platforms import deploy, tick_by_cron

    publish(hub, "jsonl", 10, 7)
    keys = {"store": "modal:campaigns", "platforms": [{"kind": "modal", "gpu": "L4"}], "max_usd": 1}
    status, output = deploy(cloud, write_campaign(tmp_path, "hf:me/web", steps=4, **keys))
    assert status == 0, output
    assert tick_by_cron(cloud)["status"] == "preparing"
    assert "Training a tokenizer" not in cloud.started("tick_campaign")[0].log
    wait_for(cloud.idle)
    assert tick_by_cron(cloud)["status"] == "running"
    wait_for(cloud.idle)
    cloud.fire("tick_campaign")
    state = State.parse(max((cloud.folder / "volumes" / "vo-campaigns").rglob("campaign.json")).read_bytes(), "state")
    assert state.finished and len(cloud.started("prepare_on_cpu")) == 1
    assert sum(billed([each]) * each.seconds for each in cloud.containers) < state.usd()


def test_a_campaign_prepares_in_the_background_and_reads_more_for_a_higher_target(hub, tmp_path, workspace):
    publish(hub, "jsonl", 10, 7)

    def command(action, steps):
        flags = {"batch": 2**17 // 16, "vocab_size": 330, "ar_fraction": 1, "n_layers": 1}
        file = write_campaign(tmp_path, "hf:me/web", tokens=steps * 2**17, flags=flags)
        return finish(start("campaign", action, "--file", file, "--poll-seconds", 0.5)).result

    assert command("tick", 2)["status"] == "preparing"
    assert command("run", 2)["status"] == "finished"
    before = json.loads((workspace.runs / "c" / "config.json").read_text())["sources"][0]["reads"]
    shutil.rmtree(workspace.data)
    assert command("tick", 14)["status"] == "preparing"
    assert command("run", 14)["step"] == 14
    after = json.loads((workspace.runs / "c" / "config.json").read_text())["sources"][0]["reads"]
    assert after[:1] == before and after[1][0] == 2 * 2**17 // 16 and after[1][1] >= 14 * 2**17
