"""A campaign's state as a result, and as text."""

import math
import time
from collections.abc import Collection

from staticfire.campaign.decide import Launch, decide, week_start
from staticfire.campaign.spec import Campaign
from staticfire.campaign.state import State
from staticfire.config.console import table
from staticfire.config.storage import Json

_JOBS_SHOWN = 10


def when(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(unix_time))


def status_of(campaign: Campaign, state: State | None, now: float, usable: Collection[str]) -> Json:
    """Returns the campaign's status as a result.

    Its `status` is new, preparing, running, ready, waiting, out_of_budget, paused, failed or finished.
    """
    spec = campaign.spec
    if state and state.preparing:
        message = "Its data is being tokenised. The first tick after that launches a job."
        return {"campaign": spec.name, "status": "preparing", "message": message}
    if not state or not (state.record or state.failure):
        return {"campaign": spec.name, "status": "new", "message": "It has not begun. `campaign tick` begins it."}
    jobs = [
        job.model_dump(
            include={
                "id",
                "platform",
                "started",
                "from_step",
                "to_step",
                "usd",
                "seconds",
                "outcome",
                "settled",
                "note",
            }
        )
        for job in state.jobs
    ]
    return {
        "campaign": spec.name,
        **_phase(campaign, state, now, usable),
        "step": state.step,
        "steps": state.steps,
        "tokens": state.tokens,
        "target_tokens": spec.tokens,
        "usd": round(state.usd(), 6),
        "usd_this_week": round(state.usd(week_start(now)), 6),
        "jobs": jobs,
    }


def _phase(campaign: Campaign, state: State, now: float, usable: Collection[str]) -> Json:
    job = state.leased
    if state.finished:
        return {"status": "finished", "message": "It has reached its target."}
    if state.failure:
        message = f"{state.failure} Once that is mended, `campaign resume` goes on."
        return {"status": "failed", "message": message, "exit_status": 1 if state.record else 2}
    if state.paused:
        ending = f" Job {job.id} on {job.platform} has yet to end and be collected." if job else ""
        return {"status": "paused", "message": f"`campaign resume` goes on.{ending}"}
    if job:
        return {
            "status": "running",
            "message": f"Job {job.id} is on {job.platform}, until {when(job.deadline)} at most.",
        }
    if isinstance(wait := decide(campaign, state, now, usable), Launch):
        return {"status": "ready", "message": f"The next tick launches on {wait.platform.name}."}
    if wait.until == math.inf:
        status = "out_of_budget" if wait.for_money else "waiting"
        return {
            "status": status,
            "until": None,
            "for_money": wait.for_money,
            "message": f"It cannot go on as it is: {wait.reason}.",
        }
    message = f"It waits until {when(wait.until)}: {wait.reason}."
    return {"status": "waiting", "until": wait.until, "for_money": wait.for_money, "message": message}


def _progress_line(progress: Json, steps: int) -> str:
    if progress["phase"] == "queued":
        return "The job waits in its platform's queue, which shortens its session."
    doing = {"installing": "installing packages"}.get(progress["phase"], progress["phase"])
    if progress["step"]:
        doing = f"at step {progress['step']:,} of {steps:,}"
        if progress["tokens_per_second"]:
            doing += f", at {progress['tokens_per_second']:,.0f} tokens/s"
        if progress["saved_step"]:
            doing += f", and had saved step {progress['saved_step']:,}"
    after = "It has been silent since, and keeps its lease until its deadline."
    return f"At {when(progress['time'])} the job was {doing}. " + (
        after if progress["silent"] else "Its work is collected and verified when it ends."
    )


def status_lines(result: Json, jobs: bool = True) -> list[str]:
    lines = [
        f"Campaign {result['campaign']}: {result['status'].replace('_', ' ')}. {result.get('message', '')}".rstrip()
    ]
    if result.get("steps"):
        lines.append(
            f"{result['tokens']:,} of {result['target_tokens']:,} tokens are verified (step {result['step']:,} of "
            f"{result['steps']:,}). Used or reserved: {result['usd']:.2f} USD, {result['usd_this_week']:.2f} this week."
        )
    if "progress" in result:
        lines.append(_progress_line(result["progress"], result["steps"]))
    rows = [
        [
            *(job["id"], job["platform"], when(job["started"]), f"{job['from_step']:,} to {job['to_step']:,}"),
            *(
                f"{job['seconds'] / 3600:.2f}",
                f"{job['usd']:.2f}",
                job["outcome"] + ("" if job["settled"] else ", reserved"),
            ),
        ]
        for job in result.get("jobs", [])[-_JOBS_SHOWN:]
    ]
    if jobs and rows:
        lines += ["", *table(["Job", "Platform", "Started", "Steps", "Hours", "USD", ""], rows)]
    for job in result.get("jobs", [])[-2:] if jobs else []:
        if job["note"].rstrip(".") not in result.get("message", ""):
            lines.append(f"Job {job['id']}: {job['note']}")
    lines += [f"Recurring job {name}: {outcome}." for name, outcome in result.get("recurring", {}).items()]
    return lines + ([f"Run: {result.get('run')}"] if "run" in result else [])
