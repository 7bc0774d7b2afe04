"""Run the steps of a file one after another under one budget, and promote the model if it is good enough."""

from pathlib import Path

from staticfire.cloud.billing import use_live_rates
from staticfire.cloud.calls import Answer, Backend, Job
from staticfire.cloud.chains import run_chain, with_chain
from staticfire.cloud.paid_calls import CONDUCTOR, PREPARE, PaidCall, enter, spawn_conductor
from staticfire.cloud.stage import Stage, register
from staticfire.cloud.volume_workspace import is_leased
from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.flags import Flags, Positive, Text
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.prices import Prices
from staticfire.engine.flags import WritingDevice
from staticfire.pipelines.launching import (
    require_modal_steps,
    upload_file,
    uploaded_pipeline,
    volumes_of,
    with_fetched_outputs,
)
from staticfire.pipelines.pipeline import STAGE_NAME, Pipeline, record_failure
from staticfire.pipelines.planning import Planner
from staticfire.pipelines.proving import prove
from staticfire.pipelines.results import PipelineDryRun, PipelineResult
from staticfire.pipelines.spec import PipelineSpec
from staticfire.train.limits import DEFAULT_MAX_USD
from staticfire.train.quote import modal_command


class Config(Flags):
    """Pipeline."""

    file: Text = "pipeline.toml"
    """The file with the steps. Paths in it are relative to it."""
    budget: Positive | None = None
    """The USD for all steps and attempts of one pass. Without it: the file's, or on Modal 2."""
    dry_run: bool = False
    """Prove the whole chain on this CPU in small form, and price each step."""
    fresh: bool = False
    """Run every step again, under new names. Nothing is deleted."""
    new_pass: bool = False
    """Begin with the whole budget, although the last pass has not finished. Finished steps are kept."""
    device: WritingDevice | None = None
    """The device of every step that has one: auto, cpu, mps, cuda or cuda:N."""
    prices: Text | None = None
    """A TOML file that overrides the built-in prices."""


def _spec_of(config: Config) -> PipelineSpec:
    shared = {"device": config.device, "prices": config.prices and str(Path(config.prices).expanduser().absolute())}
    return PipelineSpec.read(Path(config.file).expanduser(), {name: value for name, value in shared.items() if value})


def _plan(config: Config, planner: Planner, capped_at: float | None = None) -> Pipeline:
    earlier = None if config.fresh else Pipeline.stored(planner.spec.name, planner.runs)
    goes_on = earlier and not (earlier.has_finished or config.new_pass)
    # A pass keeps the budget that it was given, unless the file's has changed since.
    kept = earlier.budget if earlier and goes_on and earlier.budget_of_file == planner.spec.budget else None
    budget = config.budget or kept or planner.spec.budget or (earlier and earlier.budget) or capped_at
    return planner.plan(budget, earlier, fresh=config.fresh, new_pass=config.new_pass)


def run_pipeline(config: Config, workspace: Workspace) -> PipelineResult | PipelineDryRun:
    spec = _spec_of(config)
    workspace.require_writable()
    if config.dry_run:
        use_live_rates()
        prices = Prices.load(config.prices)
        plan = _plan(config.model_copy(update={"fresh": True}), Planner(spec, workspace, True, prices))
        flags = {name: value for name, value in config.given().items() if name not in ("dry_run", "device")}
        return prove(spec, plan, workspace, prices, modal_command(STAGE_NAME, flags))
    plan = _plan(config, Planner(spec, workspace, False, Prices.load(config.prices)))
    if plan.budget:
        say("This machine is free, so training spends the budget at the price of each step's card. Nothing is billed.")
    return PipelineResult.model_validate(run_chain(plan, workspace))


class _PipelineStage(Stage[Config, PipelineResult | PipelineDryRun]):
    """The laptop plans a pipeline. If it cannot see all files, or a schedule starts the pass, a CPU container does."""

    def read(self, result: Result) -> Result:
        return PipelineDryRun.model_validate(result.as_json()) if result.dry_run else super().read(result)

    def functions(self, config: Config) -> frozenset[str]:
        require_modal_steps(spec := _spec_of(config))
        return frozenset({CONDUCTOR, PREPARE}).union(*(step.stage.functions(step.config()) for step in spec.steps))

    def image_flags(self, config: Config) -> Json:
        return {"requirements": _spec_of(config).requirements}

    def start(self, config: Config, job: Job, backend: Backend) -> str:
        spec = _spec_of(config)
        if is_leased(backend.shared, f"runs/{spec.name}"):
            raise InputError(
                f"The pipeline {spec.name} is running. `logs {spec.name}` follows it, and `stop` pauses it."
            )
        planner = Planner(spec, Workspace(), True, Prices.load(config.prices), volumes_of(backend))
        plan = _plan(config, planner, DEFAULT_MAX_USD)
        if plan.budget == DEFAULT_MAX_USD and not (config.budget or spec.budget):
            say(f"No budget was given, so the pipeline has {DEFAULT_MAX_USD:g} USD.")
        spec = uploaded_pipeline(spec, backend)
        job = job.but(flags={"budget": plan.budget}, later_flags=[step.flags for step in spec.steps])
        if not planner.sees_all_files:
            flags = config.given() | job.flags | {"file": upload_file(spec, backend), "prices": None}
            return spawn_conductor(backend, job.but(flags=flags))
        for step, moved in zip(plan.steps, spec.steps, strict=True):
            step.flags = {name: value for name, value in step.flags.items() if name == "processes"} | moved.flags
        return spawn_conductor(backend, with_chain(job, plan))

    def on_cpu(self, config: Config, workspace: Workspace) -> Answer:
        plan = _plan(config, Planner(_spec_of(config), workspace, True, Prices.load()))
        return Answer(flags=plan.model_dump(mode="json"))

    def conduct(self, job: Job, backend: Backend) -> Answer | Job:
        """Has a container plan the pipeline. The conductors of its steps follow."""
        planned, charge = PaidCall(backend, job, "plan").on_cpu(PREPARE, job.flags["budget"])
        enter(charge, backend, None)
        if not planned.result:
            plan = Pipeline.model_validate(planned.flags | {"other_usd": charge.usd})
            return with_chain(job.but(leg=job.leg + 1), plan)
        if job.flags.get("new_pass"):
            workspace = backend.workspace(job.launch)
            record_failure(PipelineSpec.read(Path(job.flags["file"])).name, planned.result, workspace)
        return planned

    def conclude(self, config: Config, result: Result, backend: Backend) -> Result:
        if "steps" not in result.as_json():
            return result
        return with_fetched_outputs(PipelineResult.model_validate(result.as_json()), _spec_of(config), backend)


STAGE = register(_PipelineStage(name=STAGE_NAME, about=__doc__, config=Config, run=run_pipeline, result=PipelineResult))
