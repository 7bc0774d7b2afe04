"""This module prices a job on each GPU, refuses one that cannot work, and warns where it would waste money."""

import math
import shlex
import shutil
from dataclasses import dataclass

from staticfire.config.console import counted, hushed
from staticfire.config.errors import InputError
from staticfire.config.flags import flag
from staticfire.config.hub import FREE_ACCOUNT_BYTES
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.costs.meter import GRACE_SECONDS, STARTUP_SECONDS, saves_in_time
from staticfire.costs.pacing import BESIDES_STEPS
from staticfire.costs.plan import Plan, make_plans, plan_for, plan_table
from staticfire.costs.preparing import HEAD_TOKENS, Preparation
from staticfire.costs.prices import Prices, gpus_label, parse_gpus
from staticfire.data.preview import Preview
from staticfire.engine.flags import RecipeFlags
from staticfire.engine.workload import Workload
from staticfire.runs.folder import RunFolder, RunRecord
from staticfire.runs.hub_store import KEPT_ON_HUB, SECONDS_BETWEEN_COMMITS
from staticfire.runs.results import known_speeds
from staticfire.train.budget import SURVEY_SECONDS, Market, fitted, for_data, has_choices
from staticfire.train.config import RunConfig
from staticfire.train.identity import require_nothing_to_continue, require_same_recipe, with_base
from staticfire.train.job import TrainingJob
from staticfire.train.limits import host_weights, limits_of
from staticfire.train.preparation import SPARE_FOR_SPEED
from staticfire.train.targets import most_steps, retargeted, target_steps

MANY_PASSES = 20
_FETCHED_BYTES_PER_SECOND = 100e6


@dataclass(frozen=True)
class Progress:
    """This records how far training has come in the run that a command would resume."""

    name: str
    record: RunRecord
    step: int
    ledger: Ledger


def resolve(asked: TrainingJob, data: Preview, progress: Progress | None) -> TrainingJob:
    """Returns the job as it would train: with its run's recipe, or else with every default decided."""
    if progress:
        require_same_recipe(asked, progress.name, progress.record)
        return TrainingJob.resuming(asked.config, progress.record)
    if not asked.config.hf_repo and (asked.config.run or (data.whole and data.sample)):  # or it may yet be found
        require_nothing_to_continue(asked.config)
    return for_data(asked, data)


@dataclass
class Quote:
    job: TrainingJob
    workload: Workload
    steps: int | None
    """This is the target, or None if --hours will decide it."""
    plans: list[Plan]
    prices: Prices
    usd_spent: float
    warnings: list[str]
    preparation: Preparation
    """This prices the CPU container that runs before the GPU's. No plan includes it."""
    unit: str

    def chosen(self) -> Plan:
        """Returns the plan that a launch would follow, and raises if it cannot work."""
        config = self.job.config
        fitting = [plan for plan in self.plans if plan.fits]
        plan = _asked_plan(self.plans, config)
        if not plan.fits:
            raise InputError(
                f"The job does not fit {f'on {plan.gpu}' if fitting else 'on any listed GPU'}: one row at a "
                f"time needs {plan.peak_gib:,.1f} GiB and headroom, and {plan.gpu} has {plan.usable_gib:g}.\n"
                + "\n".join([*plan_table(self.plans, self.unit), self._what_would_fit(plan)])
            )
        share = -(-self.workload.batch // (parse_gpus(plan.gpu)[1] * config.nodes))
        if min(config.micro_batch or 0, share) > (plan.micro_batch or 0):
            raise InputError(
                f"--micro-batch {config.micro_batch} does not fit on {plan.gpu}, which has room for "
                f"{counted(plan.micro_batch or 0, 'row')}. Lower it, or drop it: the result is the same."
            )
        limits = limits_of(self.job.with_flags(gpu=plan.gpu), rented=True)
        smallest = limits.smallest_useful_usd() + self.preparation.usd
        if config.cap and config.cap < smallest:
            raise InputError(
                f"{'--budget' if config.budget else '--max-usd'} {config.cap:g} does not cover preparing the data, "
                f"starting {plan.gpu} and saving a checkpoint. Raise it to {math.ceil(smallest * 100) / 100:.2f} at "
                "the least."
            )
        return plan

    def _what_would_fit(self, plan: Plan) -> str:
        """Suggests flags that make the job fit in memory, after checking each with the planner."""
        job = self.job.with_flags(gpu=plan.gpu)
        name, count = parse_gpus(plan.gpu)
        rare = [gpus_label(gpu.name, count) for gpu in self.prices.gpus.values() if not gpu.always_listed]
        more = [gpus_label(name, n) for n in (2, 4, 8) if count < n <= self.prices.gpus[name].most_in_a_container]
        lengths = [self.workload.seq_len >> shift for shift in range(1, 8) if self.workload.seq_len >> shift >= 64]
        options: list[list[Json]] = [
            [{"gpu": gpu} for gpu in [*(each.gpu for each in self.plans if each.fits), *rare]],
            [{"gpu": gpu} for gpu in more],
            [{"low_memory": True}],
            [{"lora_rank": 16}] if job.base and job.base.pretrained else [],
            [{"seq_len": length} for length in lengths],
        ]

        def fits(change: Json) -> bool:
            changed = job.with_flags(**change)
            known = change.keys() <= type(job.config).model_fields.keys()
            return known and plan_for(changed.task.workload(), 1, changed.config, self.prices).fits

        if job.base and job.base.pretrained:
            adapter = {} if self.workload.frozen_parameters else {"lora_rank": 16}
            options.insert(-1, [] if adapter and fits(adapter) else [adapter | {"load_in_4bit": True}])
        found = filter(None, (next(filter(fits, changes), None) for changes in options))
        cures = [" ".join(_words(change)) for change in found]
        return f"Any one of these makes it fit: {', '.join(cures)}." if cures else "It needs a smaller model."

    def warnings_for(self, plan: Plan) -> list[str]:
        assert plan.usd and plan.hours
        config = self.job.config
        found = list(self.warnings)
        if (
            config.max_usd
            and not config.budget
            and config.max_usd < self.usd_spent + self.preparation.usd + plan.usd[1]
        ):
            spent = f", after {self.usd_spent:.2f} spent already" if self.usd_spent else ""
            found.append(
                f"The cap of {config.max_usd:g} USD is below the estimate of {plan.usd[0]:.2f} to {plan.usd[1]:.2f} "
                f"on {plan.gpu}{spent}, so the run may pause before its target. A higher --max-usd continues it, and "
                "--budget in its place lowers the target until the run can finish."
            )
        if config.hours and self.steps and not config.budget and config.hours < plan.hours[1]:
            found.append(
                f"--hours {config.hours:g} is below the estimate of {plan.hours[0]:.2f} to {plan.hours[1]:.2f} on "
                f"{plan.gpu}, so the run may pause before its target."
            )
        seconds = plan.hours[1] * 3600
        size = self.workload.checkpoint_bytes
        saves = 1 + max((self.steps or 0) / config.ckpt_every, seconds / 60 / config.ckpt_minutes)
        if saves > 5 and saves * (1 + size / 500e6) > 0.2 * seconds:
            found.append(
                f"The GPU would spend much of its time on {saves:,.0f} checkpoints. "
                "Raise --ckpt-every or --ckpt-minutes."
            )
        if not saves_in_time(size):
            found.append(
                f"A checkpoint of {size / 1e9:,.1f} GB may not be saved in the {GRACE_SECONDS:g} seconds that a "
                "preemption leaves. The run then goes on from its last periodic checkpoint, and repeats up to "
                f"{config.ckpt_minutes:g} minutes of work. --ckpt-minutes sets that."
            )
        # The best checkpoint stays too, and the oldest is freed only after the newest has arrived.
        stored = int(min(saves, 1 + seconds / SECONDS_BETWEEN_COMMITS, KEPT_ON_HUB + 2))
        if config.hf_repo and stored * size > FREE_ACCOUNT_BYTES:
            found.append(
                f"The run would add up to {stored * size / 1e9:,.0f} GB to {config.hf_repo}, which holds {stored} "
                f"checkpoint(s) at its fullest. A free account has {FREE_ACCOUNT_BYTES / 1e9:g} GB for all its private "
                "repos. Use a paid account or --low-memory, or drop --hf-repo."
            )
        return found


def quote_job(
    asked: TrainingJob,
    job: TrainingJob,
    data: Preview,
    progress: Progress | None,
    workspace: Workspace,
    traced: Workload | None = None,
) -> Quote:
    """Prices `job`, which `resolve` made of `asked`, on each GPU.

    `asked` may have what its budget chose for its --gpu. The other GPUs get choices of their own.
    """
    config = job.config
    workload = traced or job.task.workload()
    if asked.config.epochs and data.train_tokens is None:
        raise InputError(
            "--data does not tell its size, so --epochs has no price. Give --tokens, or bound it with --limit."
        )
    step = progress.step if progress else 0
    ledger = progress.ledger if progress else Ledger()
    if progress:
        train_tokens: float = progress.record.train_tokens
        schedule = retargeted(progress.record, asked.config, step, ledger.seconds()).schedule
        steps = schedule.steps if schedule else None
    else:
        train_tokens = data.trained_tokens(workload.seq_len) or math.inf
        steps = target_steps(job, train_tokens)
    bought = (config.budget and not config.finish) or (config.hours and not steps)

    prices = _usable_prices(config)
    plans = make_plans(workload, steps and steps - step, config, prices, known_speeds(workspace), host_weights(job))
    expected: float = steps or 0
    if bought:
        priced = job.with_flags(gpu=_asked_plan(plans, config).gpu)
        expected = Market.on_modal(prices, workspace, ledger.usd()).steps(priced, train_tokens, step)
    preparation = preparation_of(job, data, progress, expected, prices)
    if bought or asked.as_asked().task.shapes():
        market = Market.on_modal(prices, workspace, ledger.usd() + preparation.usd)
        for at, plan in enumerate(plans):
            on_card = (asked if asked.config.gpu == plan.gpu else asked.as_asked()).with_flags(gpu=plan.gpu)
            if progress:
                on_card = TrainingJob.resuming(on_card.config, progress.record)
                on_card = on_card.with_flags(**asked.config.given(RecipeFlags))
            else:
                on_card = for_data(fitted(on_card.but(**job.models), data, market), data)
            work = workload if on_card.task.workload() == job.task.workload() else on_card.task.workload()
            plans[at] = _bought(on_card, work, train_tokens, step, market, prices, workspace)
        _mark_best(plans, config)
    for plan in plans:
        plan.command = _command(asked.as_asked().config, plan, ledger.usd() + preparation.usd) if plan.fits else None
    if config.budget and (chosen := _asked_plan(plans, config)).tokens:
        steps = chosen.tokens // workload.tokens_per_step
    warnings = _data_warnings(data, workload, steps, train_tokens)
    return Quote(job, workload, steps, plans, prices, ledger.usd(), warnings, preparation, data.unit)


def _usable_prices(config: RunConfig) -> Prices:
    prices = Prices.load(config.prices)
    if config.precision == "bf16":
        if parse_gpus(config.gpu or "auto")[0] == "T4":
            raise InputError("A T4 has no bf16 arithmetic. Drop --precision, or choose another --gpu.")
        del prices.gpus["T4"]
    return prices


def _data_warnings(data: Preview, workload: Workload, steps: int | None, train_tokens: float) -> list[str]:
    warnings = []
    if steps and (passes := steps * workload.tokens_per_step / train_tokens) > MANY_PASSES:
        warnings.append(
            f"The target is {passes:,.0f} passes over {counted(train_tokens, data.unit)}. After a few, "
            "a model learns its data by heart and gets worse. Add data, or lower the target."
        )
    if steps and data.sample and data.sample.is_assembled:
        portions = data.sample.portions
        for portion in portions:
            share = portion.weight / sum(each.weight for each in portions)
            if passes <= MANY_PASSES < (own := steps * workload.tokens_per_step * share / portion.size):
                warnings.append(f"The mix goes {own:,.0f} times over {portion.label}. Lower its weight.")
    if warning := data.sizes and data.sample and data.sizes.warning(workload.seq_len):
        warnings.append(warning)
    return warnings


def _asked_plan(plans: list[Plan], config: RunConfig) -> Plan:
    gpu = config.gpu or "auto"
    return next((p for p in plans if p.gpu == gpu or (gpu.startswith("auto") and p.best_value)), plans[-1])


def preparation_of(
    job: TrainingJob, data: Preview, progress: Progress | None, steps: float, prices: Prices
) -> Preparation:
    """Prices preparing the data of a run that will take about so many steps."""
    config = job.config
    work = job.task.workload()
    tokens = data.train_tokens or math.inf
    wanted = steps * work.tokens_per_step * (SPARE_FOR_SPEED if config.budget or not config.has_target else 1)
    if progress:
        unread = [each for each in progress.record.sources if not each["whole"]]
        have = sum(each["reads"][-1][1] for each in progress.record.sources)
        tokens = max(min(wanted, progress.record.train_tokens) - have, 0) if unread else 0
    elif data.unit == "token":
        tokens = 0 if data.prepared else min(tokens, max(wanted, HEAD_TOKENS))
    weights = 2 * work.parameters * bool(job.base and job.base.pretrained and not progress)
    facts = data.vocab_size, data.sizes is not None, data.files, config.given().get("workers")
    tokens = tokens if tokens < math.inf and data.unit == "token" else 0
    return Preparation.of(tokens, *facts, prices, weights / _FETCHED_BYTES_PER_SECOND)


def _bought(
    job: TrainingJob,
    work: Workload,
    train_tokens: float,
    step: int,
    market: Market,
    prices: Prices,
    workspace: Workspace,
) -> Plan:
    """Returns the plan on the job's GPU, with what its limits buy there."""
    config = job.config
    steps = int(market.steps(job, train_tokens, step))
    more = max(steps - step, 0) if config.budget or config.has_target else None
    plan = plan_for(work, more, config, prices, known_speeds(workspace), host_weights(job))
    if plan.usd and plan.hours:
        plan.parameters = work.parameters
        plan.tokens = steps * work.tokens_per_step
        plan.passes = plan.tokens / train_tokens if train_tokens < math.inf else None
    if plan.hours and config.budget:  # another speed changes the tokens, and not the price
        most = (market.seconds(job) * BESIDES_STEPS + STARTUP_SECONDS) / 3600
        low = min(plan.hours[0], most) if steps >= most_steps(job, train_tokens) else most
        plan.hours = low, max(min(plan.hours[1], most), low)
        plan.usd = plan.hours[0] * plan.usd_per_hour, plan.hours[1] * plan.usd_per_hour
    return plan


def _mark_best(plans: list[Plan], config: RunConfig) -> None:
    """Marks the best plan: the one that buys the most training with a budget, or else the most per dollar."""

    def value(plan: Plan) -> tuple[float, float]:
        training = (plan.parameters or 0) * (plan.tokens or 0)
        usd = sum(plan.usd or ())
        if not config.budget:
            return training / usd, 0
        return training >= 0.98 * most, -usd if training else -plan.usd_per_hour

    if fitting := [plan for plan in plans if plan.fits]:
        most = max((plan.parameters or 0) * (plan.tokens or 0) for plan in fitting)
        max(fitting, key=value).best_value = True
        min(fitting, key=lambda plan: sum(plan.usd or ())).cheapest = not config.budget


def best_gpu(config: RunConfig, workspace: Workspace, data: Preview | None = None) -> str:
    """Returns the GPU that --gpu auto means, for a rehearsal or a dry run that has yet to choose its model."""
    record = RunFolder(workspace.runs / config.run).record() if config.run and not config.fresh else None
    asked = TrainingJob.resuming(config, record) if record else with_base(TrainingJob.of(config), workspace)
    asked = asked.task.checked()
    if record:
        data = Preview(record.config.get("vocab_size", 0), record.train_tokens, True, "", unit=record.unit)
    elif config.budget or has_choices(asked):
        data = data or asked.data.preview(workspace, SURVEY_SECONDS)
    else:
        data = asked.data.rough_preview(workspace)
        asked = asked.with_flags(epochs=None)
    job = asked if record else for_data(asked, data)
    with hushed():
        quote = quote_job(asked, job, data, None, workspace)
    quote.job = job.with_flags(budget=None, max_usd=None)  # a rehearsal pays for no start
    return quote.chosen().gpu


def disk_warnings(quote: Quote, workspace: Workspace) -> list[str]:
    needed = (quote.job.config.keep_checkpoints + 1) * quote.workload.checkpoint_bytes
    free = shutil.disk_usage(workspace.nearest_existing()).free
    if needed < free:
        return []
    return [
        f"On this machine the checkpoints would need {needed / 1e9:,.1f} GB, and {workspace.runs} has "
        f"{free / 1e9:,.1f} free. Lower --keep-checkpoints, or move STATICFIRE_HOME."
    ]


def _command(asked: RunConfig, plan: Plan, usd_spent: float) -> str:
    assert plan.usd
    # A cap at the estimate itself would pause the run just short of its end.
    cap = asked.max_usd or math.ceil((usd_spent + 1.1 * plan.usd[1] + plan.usd_per_hour / 20) * 10) / 10
    given = asked.given()
    flags = {name: value for name, value in given.items() if name not in ("dry_run", "device", "processes", "max_usd")}
    flags |= {"gpu": plan.gpu} | ({} if asked.budget else {"max_usd": cap})
    if "micro_batch" in flags:
        flags["micro_batch"] = plan.micro_batch
    return modal_command(asked.stage, flags)


def modal_command(stage: str, flags: Json) -> str:
    return shlex.join(["staticfire", "launch", stage, *_words(flags)])


def _words(flags: Json) -> list[str]:
    words = []
    for name, value in flags.items():
        words += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
    return words
