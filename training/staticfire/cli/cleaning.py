"""The `clean` command: finding the uploads and the prepared data that nothing needs any more, and removing them."""

import re
from collections.abc import Callable, Iterator, Sequence

from rich.filesize import decimal

from staticfire.campaign.recurring import RECURRING_FOLDER
from staticfire.cli.control import Place
from staticfire.cloud.uploads import COMPLETE, UPLOADS
from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.storage import Json

_PREPARED = re.compile(r".+-([0-9a-f]{12})(\.unfinished)?")


def clean(places: Sequence[Place], confirm: Callable[[], bool]) -> tuple[Json, str]:
    found = {place: _unneeded(place) for place in places}
    sizes = {(place, name): sum(place.data.sizes(name).values()) for place, names in found.items() for name in names}
    listed = [{"name": name, "where": place.label, "bytes": size} for (place, name), size in sizes.items()]
    result: Json = {"status": "finished", "unneeded": listed, "removed": [], "freed_bytes": 0}
    if not sizes:
        return result, "All uploads and prepared data are in use."
    for (place, name), size in sizes.items():
        say(f"{name}, {place.label}: {decimal(size)}")
    say(f"No run needs these {decimal(sum(sizes.values()))}. A command that wants them uploads or prepares them again.")
    if not confirm():
        return result, "Nothing was removed."
    still = {place: _unneeded(place) for place in places}  # the answer may have taken a while
    removed = {(place, name): size for (place, name), size in sizes.items() if name in still[place]}
    for place, name in removed:
        place.data.remove(name + COMPLETE)  # first, so that half a folder never looks whole
        place.data.remove(f"{name}/manifest.json")
        place.data.remove(name)
    result |= {"removed": [name for _, name in removed], "freed_bytes": sum(removed.values())}
    return result, f"Removed {len(removed):,} folder(s), which freed {decimal(result['freed_bytes'])}."


def _unneeded(place: Place) -> list[str]:
    """Returns the prepared data and uploads that no stored record names, whichever release wrote the record."""
    prepared = {name: match[1] for name in place.data.names("") if (match := _PREPARED.fullmatch(name))}
    uploads = {f"{UPLOADS}/{name}": name for name in place.data.names(UPLOADS) if not name.endswith(COMPLETE)}
    if busy := [name for name, key in prepared.items() if place.is_claimed(f"data/{key}")]:
        raise InputError(f"{busy[0]} is being prepared {place.label}. Clean once that has ended.")
    records = b"\n".join(_records(place))
    return [name for name, key in (prepared | uploads).items() if key.encode() not in records]


def _records(place: Place) -> Iterator[bytes]:
    for name in place.names():
        if (record := place.runs.read_bytes(f"{name}/config.json")) is None and place.is_running(name):
            raise InputError(f"Run {name} is being prepared {place.label}. Clean once it trains.")
        yield record or b""
    for name in place.data.names(RECURRING_FOLDER):
        yield place.data.read_bytes(f"{RECURRING_FOLDER}/{name}") or b""
    yield from place.other_records()
