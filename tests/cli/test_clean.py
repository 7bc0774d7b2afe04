"""`clean` removes the prepared data and the uploads that nothing needs."""

from tests.bases import stage
from tests.running import QUICK, call, prose, train


def test_it_removes_what_no_run_needs_and_only_when_told_to(text_file, pairs_file, bases, workspace, tmp_path):
    stage("train_sft", data=pairs_file, base=bases(), run="kept", steps=2, pause_at=0.5, **QUICK)
    needed = set(workspace.data.iterdir())
    train(text_file, run="gone", steps=1)
    call("rm", "gone", "--yes")
    (other := tmp_path / "other.txt").write_text(prose(9000, 1))
    stage("prepare_data", data=other, vocab_size=300)
    unneeded = {path.name for path in set(workspace.data.iterdir()) - needed}

    assert "Give --yes" in call("clean").result["error"]
    with workspace.claim(f"data/{min(unneeded)[-12:]}"):
        assert "being prepared" in call("clean", "--yes").result["error"]
    result = call("clean", "--yes").result
    assert (set(result["removed"]), len(unneeded), result["freed_bytes"] > 0) == (unneeded, 2, True)
    assert set(workspace.data.iterdir()) == needed
    assert stage("train_sft", run="kept").result["status"] == "finished"
