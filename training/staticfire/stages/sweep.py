"""Try several recipes of a training stage under one cap, and give the money to the best."""

import dataclasses
import time
from collections.abc import Sequence
from typing import ClassVar

from staticfire.cloud.calls import Answer, Backend, Job
from staticfire.cloud.launch import capped, launch_flags, remote_record
from staticfire.cloud.paid_calls import CONDUCTOR, PREPARE, spawn_conductor, spawn_once
from staticfire.cloud.stage import Stage, register
from staticfire.cloud.uploads import PATH_FLAGS
from staticfire.cloud.workflows import explain_local_price, prepare_on_cpu, with_rehearsed_gpu
from staticfire.config.console import say
from staticfire.config.flags import Flags, build_config, peek
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.grading.flags import FUNCTION_FLAGS
from staticfire.runs.folder import limits_in_force
from staticfire.sweeps.flags import DEFAULT_STAGE, WHOLE_SWEEP, SweepFlags, trial_stage
from staticfire.sweeps.pricing import price_sweep
from staticfire.sweeps.results import SweepDryRun, SweepResult
from staticfire.sweeps.running import Sweep, Turn, prepare_sweep, under_its_limits
from staticfire.train.attempt import train_run
from staticfire.train.limits import host_of_run
from staticfire.train.trackers import require_trackers

Config = SweepFlags
_UPLOADED = (*PATH_FLAGS, *FUNCTION_FLAGS, "mix")


def run_sweep(config: Config, workspace: Workspace) -> SweepResult | SweepDryRun:
    """Runs the sweep on this machine, where the trials take turns."""
    trials = config.draw()
    if config.whole().dry_run:
        return price_sweep(config, trials, workspace)
    require_trackers(first := with_rehearsed_gpu(config.config_of(trials[0]), workspace))
    config = build_config(Config, config.given() | {"gpu": first.gpu})
    explain_local_price(first.gpu, config.whole().max_usd)
    name = prepare_sweep(config, trials, workspace)
    with workspace.claim(f"runs/{name}"):
        sweep = Sweep(under_its_limits(config, name, workspace), name, workspace)
        while isinstance(turns := sweep.next_turns(1), list):
            sweep.announce(turns[0])
            if outcome := sweep.after(turns[0], train_run(sweep.config_of(turns[0]), workspace)):
                return sweep.conclude(outcome)
        return sweep.conclude(turns)


class _SweepStage(Stage[Config, SweepResult | SweepDryRun]):
    """On Modal each group of trials has a conductor, which starts the next one's.

    The laptop draws the trials, and sends them as a grid with one list for each flag, to be read across.
    """

    makes_run: ClassVar[bool] = True

    def flag_groups(self, words: Sequence[str]) -> list[type[Flags]]:
        return [Config, *trial_stage(peek(words, "stage") or DEFAULT_STAGE).flag_groups(words)]

    def read(self, result: Result) -> Result:
        return SweepDryRun.model_validate(result.as_json()) if result.dry_run else super().read(result)

    def functions(self, config: Config) -> frozenset[str]:
        return frozenset({CONDUCTOR, PREPARE, str(trial_stage(config.stage).requires.function)})

    def start(self, config: Config, job: Job, backend: Backend) -> str:
        trials = config.draw()
        whole = config.whole()
        earlier = remote_record(whole.run, backend.runs) if whole.run and not whole.fresh else None
        given_cap = limits_in_force(whole.given(), earlier.limits if earlier else {}).get("max_usd")
        cap = capped(given_cap, "the sweep")
        gpu = config.whole().gpu or backend.default_gpu(str(trial_stage(config.stage).requires.function))
        launched = {}
        say(f"The sweep has {len(trials)} trials. The estimate below is for finishing one of them.")
        moved: list[Json] = []
        for values in trials:  # checked and uploaded once for each set of files
            if (paths := str([value for name, value in values.items() if name in _UPLOADED])) not in launched:
                asked = config.config_of(values | {"gpu": gpu, "max_usd": cap})
                launched[paths] = launch_flags(asked, gpu, backend.data, backend.runs, backend.home)
                gpu = launched[paths]["gpu"]
            moved.append(values | {name: launched[paths][name] for name in values if name in _UPLOADED})
        shared = {name: value for name, value in next(iter(launched.values())).items() if name not in config.vary}
        shared["max_usd"] = given_cap
        own = config.given(Config) | {name: value for name, value in config.shared().items() if name in WHOLE_SWEEP}
        columns = {name: [values[name] for values in moved] for name in config.vary}
        flags = {name: value for name, value in (own | shared | {"vary": columns}).items() if value is not None}
        return spawn_conductor(backend, job.but(flags=flags, later_flags=moved))

    def upload(self, config: Config, backend: Backend) -> Json:
        stage = trial_stage(config.stage)
        trials = [stage.upload(config.config_of(values), backend) for values in config.draw()]
        shared = {name: value for name, value in trials[0].items() if name not in config.vary and name in _UPLOADED}
        return config.given() | shared | {"vary": {name: [each[name] for each in trials] for name in config.vary}}

    def on_cpu(self, config: Config, workspace: Workspace) -> Answer:
        trials = [dict(zip(config.vary, values, strict=True)) for values in zip(*config.vary.values(), strict=True)]
        name = prepare_sweep(config, trials, workspace)
        return Answer(flags=under_its_limits(config, name, workspace).given() | {"run": name, "fresh": False})

    def conduct(self, job: Job, backend: Backend) -> Answer | Job:
        if job.leg == 0:
            if (prepared := prepare_on_cpu(job, backend)).result:
                return prepared
            job = job.but(flags=prepared.flags)
        config = build_config(Config, job.flags)
        workspace = backend.workspace(job.launch)
        with workspace.claim(f"runs/{job.flags['run']}"):
            sweep = Sweep(config, job.flags["run"], workspace, dict(job.state))
            # A conductor that is run again must find the same trials, with the same shares of the money.
            if not (stored := backend.shared.get(key := f"turns/{job.launch}/{job.leg}")):
                if isinstance(found := sweep.next_turns(config.parallel), Result):
                    return Answer(result=sweep.conclude(found))
                backend.shared.put(key, stored := [dataclasses.asdict(turn) for turn in found])
            turns = [Turn(**each) for each in stored]
            calls = [self._spawn(sweep, turn, job, backend) for turn in turns]
            results = [backend.wait(call).result or Result() for call in calls]
            backend.workspace(job.launch)  # to see what they wrote
            if outcomes := list(filter(None, map(sweep.after, turns, results))):
                return Answer(result=sweep.conclude(outcomes[0]))
        return job.but(leg=job.leg + 1, state=sweep.failures)

    def _spawn(self, sweep: Sweep, turn: Turn, job: Job, backend: Backend) -> str:
        config = sweep.config_of(turn)
        stage = trial_stage(sweep.flags.stage)
        sweep.announce(turn)
        trial = job.but(stage=stage.name, flags=config.given(), deadline=time.time() + job.leg_seconds, state={})
        host = host_of_run(config, sweep.workspace)
        return spawn_once(backend, str(stage.requires.function), trial, turn.run, host, config.gpu)


STAGE = register(_SweepStage(name="sweep", about=__doc__, config=Config, run=run_sweep, result=SweepResult))
