"""What a supervisor works with: changing the state, reporting events, and telling a webhook of the campaign's end."""

import json
import time
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from http.client import HTTPException

from staticfire.campaign import changes
from staticfire.campaign.decide import week_start
from staticfire.campaign.platforms.platform import Platform
from staticfire.campaign.spec import Campaign
from staticfire.campaign.state import Job, State
from staticfire.campaign.stores.store import Store
from staticfire.campaign.transfers import Transfers
from staticfire.config.console import warn
from staticfire.config.errors import StaticfireError, UnreachableError
from staticfire.config.storage import Json

_MOST_TRIES = 20

Preparer = Callable[[str, Json, str], Json | None]
"""Takes a stage, its flags and a launch id. Returns the result of preparing that run, or None while that goes on."""


@dataclass(frozen=True)
class Context:
    campaign: Campaign
    store: Store
    transfers: Transfers
    platforms: Mapping[str, Platform]
    """The platforms that this supervisor may use."""
    host: str
    clock: Callable[[], float] = time.time
    prepare: Preparer | None = None
    """Prepares a run outside the tick."""

    def update(self, change: Callable[[State], State]) -> State:
        """Applies a change to the latest state, and returns the new one. An unchanged state is not written."""
        for _ in range(_MOST_TRIES):
            if not (state := self.store.read()):
                raise UnreachableError("The campaign's state has gone from its store.")
            if (changed := change(state)) == state:
                return state
            if self.store.replace(changed := changed.but(revision=state.revision + 1)):
                return changed
        raise UnreachableError("Other supervisors keep changing the campaign's state.")

    def note(self, job: Job, **values: object) -> State:
        return self.update(lambda state: changes.noting(state, job, **values))

    def sees(self, job: Job) -> bool:
        return job.platform in self.platforms and job.host in (None, self.host)

    def platform_of(self, job: Job) -> Platform:
        if not self.sees(job):
            raise UnreachableError(f"Job {job.id} is on {job.host or job.platform}, which cannot be seen from here.")
        return self.platforms[job.platform]

    def settle(self, job: Job) -> State | None:
        """Stops a job without a lease, records its cost and clears its files. Returns None if that must wait."""
        try:
            platform = self.platform_of(job)
            if not job.settled:
                platform.stop(job, force=True)
                if (sight := platform.look(job)).phase == "running":
                    return None
                self.update(lambda state: changes.settling(state, job, sight.usd, sight.lived(job, self.clock())))
            platform.clear(job)
        except StaticfireError as error:
            warn(f"Job {job.id} is not cleared yet. {error}")
            return None
        return self.update(lambda state: state.with_job(job.id, cleared=True))


def report(context: Context, state: State, status: Json) -> None:
    """Tells the webhook that the campaign finished, failed or ran out of money. It repeats until that is received."""
    spec = context.campaign.spec
    if status["status"] in ("finished", "failed"):
        event = status["status"]
        occasion = str(len(state.jobs))
    elif status.get("for_money"):
        event = "out_of_budget"
        occasion = str(week_start(context.clock()) if status["until"] else spec.max_usd)
    else:
        return
    if spec.webhook and (key := f"{event}/{occasion}") not in state.told:
        facts = {name: status[name] for name in ("campaign", "tokens", "target_tokens", "usd")}
        if post(spec.webhook, event, f"Campaign {spec.name}: {event.replace('_', ' ')}. {status['message']}", facts):
            context.update(lambda state: state.but(told=(*state.told, key)))


def post(url: str, event: str, text: str, facts: Json) -> bool:
    body = json.dumps({"event": event, "text": text} | facts).encode()
    try:
        urllib.request.urlopen(
            urllib.request.Request(url, body, {"Content-Type": "application/json"}), timeout=30
        ).close()
    except (OSError, ValueError, HTTPException) as error:  # its URL is a secret, and stays out of the message
        warn(f"The webhook did not take the event {event} ({getattr(error, 'code', type(error).__name__)}).")
        return False
    return True
