"""Telling a webhook that a campaign has finished, failed or run out of budget."""

import json
import urllib.request
from http.client import HTTPException

from staticfire.campaign.context import Context
from staticfire.campaign.decide import week_start
from staticfire.campaign.state import State
from staticfire.config.console import warn
from staticfire.config.storage import Json


def report(site: Context, state: State, status: Json) -> None:
    """At least once: an event counts as told only after it was received."""
    spec = site.campaign.spec
    if status["status"] in ("finished", "failed"):
        event, occasion = status["status"], str(len(state.jobs))
    elif status.get("for_money"):
        event, occasion = "out_of_budget", str(week_start(site.clock()) if status["until"] else spec.max_usd)
    else:
        return
    if spec.webhook and (key := f"{event}/{occasion}") not in state.told:
        facts = {name: status[name] for name in ("campaign", "tokens", "target_tokens", "usd")}
        if post(spec.webhook, event, f"Campaign {spec.name}: {event.replace('_', ' ')}. {status['message']}", facts):
            site.update(lambda state: state.but(told=(*state.told, key)))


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
