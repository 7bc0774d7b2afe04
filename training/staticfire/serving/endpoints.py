"""Keeps the record and the spending of each endpoint on Modal, and lists and stops endpoints from the client."""

import json
import re
import tempfile
from pathlib import Path

from staticfire.config.console import table
from staticfire.config.errors import InputError
from staticfire.config.flags import did_you_mean
from staticfire.config.results import Record
from staticfire.config.storage import Json, json_sha256, parse_json
from staticfire.costs.ledger import OTHER_USES, USES_FILE, Charge, Ledger
from staticfire.runs.files import Files

PREFIX = "serve:"
"""This prefix tells `stop` that a name is an endpoint's."""
_FOLDER = f"{OTHER_USES}/endpoints"
_VERSION = 1


class Endpoint(Record):
    """Records an endpoint. Each is a Modal app of its own, so that stopping it stops nothing else."""

    format_version: int = _VERSION
    name: str
    model: str
    """The value of --run or --model."""
    ledger: str
    """The folder on the runs volume whose uses.json has its charges."""
    launch: str
    gpu: str
    max_usd: float
    url: str | None = None
    proxy_auth: bool = False
    flags: Json | None = None
    """The flags of the endpoint's containers, which name the files that it needs."""
    ended: str | None = None
    """Why the endpoint stopped itself, if it did."""

    @property
    def app(self) -> str:
        label = re.sub(r"[^a-z0-9]+", "-", self.name.lower())[-24:].strip("-")
        return "staticfire-serve-" + (label if label == self.name else f"{label}-{json_sha256(self.name)[:6]}")

    @property
    def runs(self) -> list[str]:
        names = [self.model, *(self.flags or {}).get("other_runs", "").split()]
        return [name.partition("@")[0] for name in names]

    def is_deployed(self) -> bool:
        """Asks Modal whether the app is deployed, because it may have been stopped on Modal's site."""
        from staticfire.cloud.on_modal import is_deployed

        return is_deployed(self.app)

    def purpose(self, step: str) -> str:
        return f"serve {self.name}: {step}"

    def charges(self, ledger: Ledger) -> list[Charge]:
        """Returns the charges of all the endpoint's deployments."""
        return [charge for charge in ledger.charges if charge.purpose.rpartition(": ")[0] == f"serve {self.name}"]

    def read_ledger(self, runs: Files) -> Ledger:
        with tempfile.TemporaryDirectory() as scratch:
            return Ledger.read(runs.download(self.ledger, [USES_FILE], Path(scratch, self.ledger)), USES_FILE)

    def write_ledger(self, ledger: Ledger, runs: Files) -> None:
        _upload(runs, f"{self.ledger}/{USES_FILE}", ledger.model_dump())

    def usd(self, runs: Files) -> float:
        return sum(charge.usd for charge in self.charges(self.read_ledger(runs)))

    def write(self, runs: Files) -> None:
        _upload(runs, f"{_FOLDER}/{self.app}.json", self.model_dump())

    def stored(self, runs: Files) -> "Endpoint | None":
        return _read(runs, f"{self.app}.json")


def _upload(runs: Files, path: str, value: Json) -> None:
    runs.upload({path: json.dumps(value, indent=2).encode()})


def _read(runs: Files, file: str) -> Endpoint | None:
    content = runs.read_bytes(path := f"{_FOLDER}/{file}")
    return None if content is None else Endpoint.model_validate(parse_json(content, path, _VERSION))


def endpoints(runs: Files) -> list[Endpoint]:
    return [endpoint for file in runs.names(_FOLDER) if (endpoint := _read(runs, file))]


def overviews(runs: Files) -> list[Json]:
    """Returns a summary of each endpoint for the `runs` command, except those whose run has been removed."""
    return [
        each.model_dump(include={"name", "model", "url", "gpu", "max_usd", "ended"})
        | {"status": "serving" if each.is_deployed() else "stopped", "usd": round(each.usd(runs), 6)}
        for each in endpoints(runs)
        if each.ledger in runs.names("")
    ]


def overview_lines(found: list[Json]) -> list[str]:
    rows = [
        [
            PREFIX + each["name"],
            each["status"],
            each["gpu"],
            f"{each['usd']:.2f} of {each['max_usd']:g}",
            str(each["url"]),
        ]
        for each in found
    ]
    notes = [f"{PREFIX}{each['name']} stopped itself: {each['ended']}" for each in found if each["ended"]]
    return ["", *table(["Endpoint", "Status", "GPU", "USD", "URL"], rows), *notes] if found else []


def stop_endpoint(name: str, runs: Files) -> tuple[Json, str]:
    from staticfire.cloud.on_modal import stop_deployed_app

    if name not in (known := {each.name: each for each in endpoints(runs)}):
        raise InputError(
            f"There is no endpoint {name!r} on Modal.{did_you_mean(name, list(known)) or ' `runs` lists them.'}"
        )
    if was_running := known[name].is_deployed():
        stop_deployed_app(known[name].app)
    text = f"Endpoint {name} {'is stopped' if was_running else 'was not running'}. Its command starts it again."
    return {"status": "finished", "endpoint": name, "was_running": was_running}, text


def serving_run(run: str, runs: Files) -> list[str]:
    """Returns the endpoints that serve a run now, under the names that `stop` takes."""
    using = (each for each in endpoints(runs) if run in each.runs)
    return [PREFIX + each.name for each in using if each.is_deployed()]
