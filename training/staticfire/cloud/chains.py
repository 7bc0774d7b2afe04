"""This module runs a chain of stages. On Modal each stage has a conductor, which starts the next one's."""

import pkgutil
import uuid

from staticfire.cloud.calls import Answer, Backend, Job
from staticfire.cloud.stage import find_stage
from staticfire.config.console import say
from staticfire.config.errors import InputError, RunError, StaticfireError
from staticfire.config.flags import build_config
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.runs.chain import Chain


def run_chain(chain: Chain, workspace: Workspace) -> Json:
    """Runs the chain on this machine, and returns its result."""
    with chain.held(workspace, uuid.uuid4().hex) as chain:
        while following := (chain := chain.prepared(workspace)).next_stage():
            say(f"== {chain.title()}")
            stage = find_stage(following[0])
            try:
                result = stage(build_config(stage.config, following[1]), workspace).as_json()
            except StaticfireError as error:
                result = error.as_result()
            chain = _after(chain, result)
        return chain.result()


def with_chain(job: Job, chain: Chain, unfinished: Job | None = None) -> Job:
    """Returns the job of a conductor that runs the chain's next stage, or that goes on with an `unfinished` one."""
    kind = f"{type(chain).__module__}:{type(chain).__name__}"
    state = {"kind": kind, "chain": chain.model_dump(mode="json"), "unfinished": unfinished and unfinished.as_json()}
    return job.but(state=state)


def has_chain(job: Job) -> bool:
    return "chain" in job.state


def conduct_chain(job: Job, backend: Backend) -> Answer | Job:
    """Conducts the chain's next stage. A conductor that is run again finds the same calls, and pays for none twice."""
    if handed_on := backend.shared.get(key := f"handed-on/{job.launch}/{job.leg}"):
        return Job.model_validate(handed_on)
    chain: Chain = pkgutil.resolve_name(job.state["kind"]).model_validate(job.state["chain"])
    workspace = backend.workspace(job.launch)
    unfinished = None
    with chain.held(workspace, job.launch) as chain:
        if following := (chain := chain.prepared(workspace)).next_stage():
            outcome = _conduct_stage(chain, *following, job, backend)
            if isinstance(outcome, Job):
                unfinished = outcome
            else:
                backend.workspace(job.launch)  # to see what the stage wrote
                chain = _after(chain, outcome.as_json()).prepared(workspace)
        if not chain.next_stage():
            return Answer(result=Result.model_validate(chain.result()))
    successor = with_chain(job.but(leg=job.leg + 1), chain, unfinished)
    backend.shared.put(key, successor.as_json())
    return successor


def _conduct_stage(chain: Chain, stage: str, flags: Json, job: Job, backend: Backend) -> Result | Job:
    say(f"== {chain.title()}")
    launch = job.launch + "+" * (chain.turns + 1)
    # Without `later_flags`, the stage's containers get only the credentials that its own flags need.
    own = job.but(stage=stage, flags=flags, launch=launch, leg=0, state={}, later_flags=[])
    if (unfinished := job.state["unfinished"]) and unfinished["launch"] == launch:
        own = Job.model_validate(unfinished)
    try:
        outcome = find_stage(stage).conduct(own, backend)
    except (InputError, RunError) as error:
        return Result.of_error(error)
    return outcome if isinstance(outcome, Job) else outcome.result or Result()


def _after(chain: Chain, result: Json) -> Chain:
    return chain.after(result).model_copy(update={"turns": chain.turns + 1})
