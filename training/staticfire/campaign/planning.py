"""`campaign plan`: simulates a campaign with the real launch decisions, a simulated clock and jobs that never fail."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from staticfire.campaign import changes
from staticfire.campaign.decide import WEEK, Launch, decide
from staticfire.campaign.platforms.kaggle_account import require_room_for_inputs, require_room_for_output
from staticfire.campaign.platforms.platform import Platform
from staticfire.campaign.spec import Campaign, PlatformSpec, Spec
from staticfire.campaign.state import Quota, Saved, State
from staticfire.campaign.status import when
from staticfire.campaign.supervisor import with_raised_target
from staticfire.campaign.transfers import own_tokens, parent_tokens
from staticfire.config.console import table, warn
from staticfire.config.errors import InputError, StaticfireError
from staticfire.config.hub import FREE_ACCOUNT_BYTES
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.meter import STARTUP_SECONDS
from staticfire.costs.plan import plan_for
from staticfire.costs.preparing import HEAD_TOKENS, Preparation
from staticfire.costs.prices import Prices
from staticfire.data.corpus.shards import dtype_for
from staticfire.data.preview import READ_SECONDS
from staticfire.runs.folder import RunRecord
from staticfire.runs.results import known_speeds
from staticfire.train.config import RunConfig, TrainingConfig
from staticfire.train.identity import with_base
from staticfire.train.job import TrainingJob
from staticfire.train.limits import limits_of
from staticfire.train.quote import MANY_PASSES, preparation_of
from staticfire.train.targets import target_steps


@dataclass(frozen=True)
class StorageNeeds:
    """The sizes, in bytes, of what a campaign stores."""

    data: int
    base: int
    checkpoint: int
    model: int
    data_is_known: bool
    """False if the source does not tell its size. It is then taken to have the target's tokens."""

    @classmethod
    def of(cls, job: TrainingJob, train_tokens: float | None) -> "StorageNeeds":
        workload = job.task.workload()
        token_bytes = 2 if dtype_for(workload.vocab_size) == "uint16" else 4
        token_bytes += bool(workload.row_tokens)  # examples mark each token as scored or not
        base = 0
        if job.base and job.base.pretrained:  # weights that are still on the Hub are taken to have 16 bits
            weights = job.base.folder.glob("model*.safetensors")
            base = sum(path.stat().st_size for path in weights) or 2 * workload.parameters
        data = job.data.stored_bytes()
        if data is None:
            data = round(_tokens_read(job.config, train_tokens) * token_bytes)
        return cls(data, base, workload.checkpoint_bytes, 4 * workload.trained_parameters, train_tokens is not None)

    @property
    def job_inputs(self) -> int:
        return self.data + self.base + 2 * self.checkpoint  # the newest and the best

    @property
    def job_output(self) -> int:
        """The bytes that a Kaggle kernel leaves: its last two checkpoints, its best, and at the end the model."""
        return 3 * self.checkpoint + self.model

    def in_store(self, spec: Spec) -> Json:
        """Returns the store's peak size: the last checkpoint and the model are in, and the oldest is not pruned."""
        checkpoints = (spec.keep_checkpoints + 1) * 2 * self.checkpoint + self.model
        return {
            "bytes": self.data + self.base + checkpoints,
            "input_bytes": self.data + self.base,
            "checkpoint_bytes": checkpoints,
            "data_size_known": self.data_is_known,
        }

    def warnings(self, spec: Spec) -> list[str]:
        needed = self.in_store(spec)["bytes"]
        if not str(spec.store).startswith("hf:") or needed <= FREE_ACCOUNT_BYTES:
            return []
        return [
            f"The store needs about {decimal(needed)}, and a free Hub account has {FREE_ACCOUNT_BYTES / 1e9:g} GB "
            "for all its private repos. Use a paid account, a modal:VOLUME store, less data or a lower "
            "keep_checkpoints."
        ]


def _tokens_read(config: RunConfig, train_tokens: float | None) -> float:
    """Returns how many tokens of the data are read. Large data is read only as far as the target."""
    return min(train_tokens or config.tokens or 0, max(config.tokens or math.inf, HEAD_TOKENS))


def storage_line(storage: Json) -> str:
    guess = " The data does not tell its size, so it is taken to have the target's tokens."
    return (
        f"The store needs about {decimal(storage['bytes'])}: {decimal(storage['input_bytes'])} for the inputs, and "
        f"{decimal(storage['checkpoint_bytes'])} for checkpoints.{'' if storage['data_size_known'] else guess}"
    )


_TPU_FLOPS = 8 * 197e12
_ASSUMED_UTILISATION = {"tpu": 0.15, "local": 0.4}
USUAL_QUOTA_HOURS = {"kaggle": 30, "kaggle-tpu": 20}
_LONGEST_PLAN_SECONDS = 520 * WEEK


def plan(
    campaign: Campaign,
    state: State | None,
    platforms: Mapping[str, Platform],
    workspace: Workspace,
    unchecked: Sequence[str] = (),
) -> Json:
    """Returns the campaign's plan. `platforms` are those that can be asked, and `unchecked` says why others cannot."""
    unchecked = list(unchecked)
    state = state and with_raised_target(campaign, state)
    training, state, train_tokens, preparation = _job(campaign, state, workspace, unchecked)
    needs = StorageNeeds.of(training, train_tokens)
    warnings = needs.warnings(campaign.spec) + _check_kaggles_limits(campaign, needs)
    for warning in warnings:
        warn(warning)
    speeds = {each.name: _speed(campaign, each, training, state, workspace) for each in campaign.spec.platforms}
    for each in campaign.spec.platforms:
        hours = USUAL_QUOTA_HOURS.get(each.name, 0)
        platform = platforms.get(each.name)
        usual = Quota(seconds_left=3600 * hours, seconds_a_week=3600 * hours, resets=time.time() + WEEK)
        state = state.with_standing(each.name, quota=platform.quota() if platform else usual if hours else None)
    spent = state.usd()
    verified = state.tokens
    earlier = len(state.jobs)
    state, now, obstacle = _play(campaign, state, {name: speed for name, (speed, _) in speeds.items()}, time.time())
    shares = []
    for name, (speed, basis) in speeds.items():
        jobs = [job for job in state.jobs[earlier:] if job.platform == name]
        tokens = sum(job.to_step - job.from_step for job in jobs) * state.tokens_per_step
        used = {"hours": sum(job.seconds for job in jobs) / 3600, "usd": sum(job.usd for job in jobs)}
        shares.append(
            {"platform": name, "jobs": len(jobs), "tokens": tokens, **used, "tokens_per_second": speed, "basis": basis}
        )
    return {
        "campaign": campaign.spec.name,
        "status": "finished",
        "platforms": shares,
        "verified_tokens": verified,
        "tokens": state.tokens,
        "target_tokens": campaign.spec.tokens,
        "finish": None if obstacle else when(now),
        "obstacle": obstacle,
        "usd": round(state.usd(), 2),
        "usd_spent": round(spent, 2),
        "storage": needs.in_store(campaign.spec),
        "preparation": preparation and preparation.as_json(),
        "warnings": warnings,
        "unchecked": unchecked,
    }


def plan_lines(result: Json) -> list[str]:
    rows = [
        [
            p["platform"],
            f"{p['jobs']:,}",
            f"{p['hours']:,.1f}",
            f"{p['tokens']:,}",
            f"{p['usd']:,.2f}",
            f"{p['tokens_per_second']:,.0f} {p['basis']}",
        ]
        for p in result["platforms"]
    ]
    end = f"It reaches {result['target_tokens']:,} tokens on {result['finish']}"
    if result["obstacle"]:
        end = f"It does not finish: {result['obstacle']}. It stops at {result['tokens']:,} tokens"
    begun = f" It starts from {result['verified_tokens']:,} tokens and {result['usd_spent']:.2f} USD."
    return [
        *table(["Platform", "Jobs", "Hours", "Tokens", "USD", "Tokens/s"], rows),
        f"{end}, for {result['usd']:,.2f} USD in all.{begun if result['verified_tokens'] else ''}",
        "That leaves out queues, failures, the time between ticks, preparing the data, and what Modal's cron costs.",
        *([Preparation(**result["preparation"]).line()] if result.get("preparation") else []),
        storage_line(result["storage"]),
        *(f"Not checked: {line}" for line in result["unchecked"]),
    ]


def _job(
    campaign: Campaign, state: State | None, workspace: Workspace, unchecked: list[str]
) -> tuple[TrainingJob, State, float | None, Preparation | None]:
    """Returns the training job, the state, the data's tokens if known, and what preparing it takes if it is large."""
    spec = campaign.spec
    if state and state.record:
        record = RunRecord.model_validate(state.record)
        return TrainingJob.resuming(spec.config(), record), state, record.train_tokens, None
    parent = parent_tokens(spec, workspace)
    config = spec.config(tokens=own_tokens(spec, parent))
    asked = with_base(TrainingJob.of(config).task.checked(), workspace)
    try:
        data = asked.data.preview(workspace, READ_SECONDS)
    except StaticfireError as error:
        if not (isinstance(config, TrainingConfig) and config.data.startswith("hf:")):
            raise
        data = asked.data.rough_preview(workspace)
        unchecked.append(f"The data. {error}")
    job = asked.task.for_data(data)
    if data.train_tokens and (passes := (config.tokens or 0) / data.train_tokens) > MANY_PASSES:
        warn(f"The target is about {passes:,.0f} passes over the data. After a few, a model learns it by heart.")
    sizes: Json = {"steps": target_steps(job, math.inf), "tokens_per_step": job.task.workload().tokens_per_step}
    save_seconds = limits_of(job, rented=False).save_seconds
    state = State(id="plan", recipe="", record={}, parent_tokens=parent, save_seconds=save_seconds, **sizes)
    preparation = preparation_of(job, data, None, state.steps, Prices.load(spec.prices))
    return job, state, data.train_tokens, preparation if preparation.tokens > HEAD_TOKENS else None


def _check_kaggles_limits(campaign: Campaign, needs: StorageNeeds) -> list[str]:
    """Refuses a job that is too large for Kaggle. Where the data's size is only a guess, that is a warning."""
    if any(each.kind == "kaggle" for each in campaign.spec.platforms):
        require_room_for_output(needs.job_output)
        try:
            require_room_for_inputs(needs.job_inputs)
        except InputError as error:
            if needs.data_is_known:
                raise
            return [f"{error} That holds if the data has the target's tokens."]
    return []


def _speed(
    campaign: Campaign, platform: PlatformSpec, training: TrainingJob, state: State, workspace: Workspace
) -> tuple[float, str]:
    """Returns a platform's tokens per second, and the basis of that figure. Refuses one that cannot run the job."""
    workload = training.task.workload()
    on_xla = platform.accelerator == "tpu" or platform.device == "xla"
    if on_xla:
        training.task.require_xla()
    gpu = platform.gpu or ("T4:2" if platform.kind == "kaggle" and not on_xla else None)
    on_gpu = _gpu_speed(campaign, gpu, training, workspace) if gpu else None
    jobs = [job for job in state.jobs if job.platform == platform.name and job.settled and job.to_step > job.from_step]
    if platform.tokens_per_second:
        return platform.tokens_per_second, "given"
    if seconds := sum(job.seconds for job in jobs):
        return sum(job.to_step - job.from_step for job in jobs) * state.tokens_per_step / seconds, "measured"
    if on_gpu:
        return on_gpu
    if on_xla:
        return _TPU_FLOPS * _ASSUMED_UTILISATION["tpu"] / workload.flops_per_token, "assumed"
    from staticfire.engine.hardware import choose_hardware

    flops = choose_hardware(platform.device or "auto", training.config.precision).product_flops()
    return flops * _ASSUMED_UTILISATION["local"] / workload.flops_per_token, "assumed"


def _gpu_speed(campaign: Campaign, gpu: str, job: TrainingJob, workspace: Workspace) -> tuple[float, str]:
    if gpu.startswith("T4") and job.config.precision == "bf16":
        raise InputError("A T4 has no bf16 arithmetic. Remove precision from [flags].")
    flags = job.with_flags(gpu=gpu).config
    prices = Prices.load(campaign.spec.prices)
    on_gpu = plan_for(job.task.workload(), 1, flags, prices, known_speeds(workspace))
    if not on_gpu.tokens_per_second:
        raise InputError(f"The job needs {on_gpu.peak_gib:,.1f} GiB, and {gpu} has {on_gpu.usable_gib:g}.")
    return on_gpu.speed, str(on_gpu.basis)


def _play(campaign: Campaign, state: State, speeds: Mapping[str, float], now: float) -> tuple[State, float, str | None]:
    """Simulates the campaign. Returns the final state, the time then, and what keeps it from finishing, if anything."""
    state = changes.resuming(state)
    horizon = now + _LONGEST_PLAN_SECONDS
    if job := state.leased:  # as if it ended now, with what is verified
        lived = min(now, job.deadline) - job.started
        state = changes.settling(state.with_job(job.id, outcome="ended"), job, job.usd * lived / job.seconds, lived)
    while state.step < state.steps:
        if now > horizon:
            return state, now, "it would take over ten years"
        if not isinstance(offer := decide(campaign, state, now, speeds), Launch):
            if offer.until == math.inf:
                return state, now, offer.reason
            now = max(offer.until, now + 1)
            continue
        name = offer.platform.name
        idle = min(STARTUP_SECONDS + state.save_seconds, offer.seconds / 2)
        step_seconds = state.tokens_per_step / speeds[name]
        steps = min(max(int((offer.seconds - idle) / step_seconds), 1), state.steps - state.step)
        seconds = idle + steps * step_seconds
        job = (state := changes.leasing(state, offer, now, None)).jobs[-1]
        state = changes.accepting(state, job, Saved(name=job.id, step=state.step + steps), 1)
        usd = min(seconds * campaign.usd_per_second[name], offer.usd)
        state = changes.settling(state.with_job(job.id, outcome="ended"), job, usd, seconds)
        if quota := state.standing(name).quota:
            resets = quota.resets + WEEK * max(math.floor((now - quota.resets) / WEEK) + 1, 0)
            state = state.with_standing(name, quota=quota.but(seconds_left=quota.left_at(now) - seconds, resets=resets))
        now += seconds
    return state, now, None
