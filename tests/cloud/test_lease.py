import pytest

from staticfire.cloud.volume_workspace import STALE_SECONDS, Lease
from staticfire.config.errors import RunError
from tests.standins.modal_volumes import Shared


def lease(shared, owner, now=0.0):
    return Lease(shared, "runs/r", owner, lambda: now)


def test_one_holder_until_it_releases():
    first = lease(shared := Shared(), "a")
    assert first.acquire()
    assert not lease(shared, "b", STALE_SECONDS - 1).acquire()
    first.release()
    assert lease(shared, "b").acquire()


@pytest.mark.parametrize(("owner", "now"), [("a", 1), ("b", STALE_SECONDS + 1)], ids=["retry", "stale"])
def test_a_holder_that_is_taken_over_can_neither_write_nor_release(owner, now):
    first, second = lease(shared := Shared(), "a"), lease(shared, owner, now)
    assert first.acquire()
    assert second.acquire()
    with pytest.raises(RunError, match="taken over runs/r"):
        first.require_held()
    first.release()
    second.require_held()


def test_of_two_who_find_the_same_stale_holder_one_wins():
    shared = Shared()
    assert lease(shared, "a").acquire()
    stale = shared["lease/runs/r"]
    assert lease(shared, "b", 1000).acquire()
    shared["lease/runs/r"] = stale  # as the loser read it, or as a winner that died left it
    assert not lease(shared, "c", 1000).acquire()
    assert lease(shared, "c", 2000).acquire()
