"""Run any training script of yours, with a dry run, a cap, retries and a folder that lasts."""

import os

from staticfire.cloud.calls import Answer, Backend, Job
from staticfire.cloud.launch import capped, remote_record
from staticfire.cloud.paid_calls import CONDUCTOR, PREPARE, spawn_conductor
from staticfire.cloud.stage import Requirements, register
from staticfire.cloud.uploads import upload_text
from staticfire.cloud.workflows import ResumableStage, explain_local_price
from staticfire.config.console import say
from staticfire.config.results import Result
from staticfire.config.secrets import keys_as_variables
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.ledger import Ledger
from staticfire.features.scripts.config import ScriptFlags
from staticfire.features.scripts.environment import python_for
from staticfire.features.scripts.running import ScriptResult, attempt_script, prepare_script
from staticfire.features.scripts.trial import ScriptDryRun, try_and_price
from staticfire.runs.folder import limits_in_force

Config = ScriptFlags


def run_script(config: Config, workspace: Workspace) -> ScriptResult | ScriptDryRun:
    if config.dry_run:
        return try_and_price(config, workspace)
    config = config.model_copy(update={"run": config.run_name()})
    explain_local_price(config.gpu, config.max_usd)
    python_for(config.requirements_text(), workspace)  # before the meter starts
    config, result = prepare_script(config, workspace)
    return result or attempt_script(config, workspace)


class _ScriptStage(ResumableStage[Config, ScriptResult | ScriptDryRun]):
    def functions(self, config: Config) -> frozenset[str]:
        return frozenset({CONDUCTOR, PREPARE, str(self.requires.function)})

    def start(self, config: Config, job: Job, backend: Backend) -> str:
        gpu = config.gpu or backend.default_gpu(str(self.requires.function))
        name = config.run_name()
        earlier = None if config.fresh else remote_record(name, backend.runs)
        stored = limits_in_force(config.given(), earlier.limits if earlier else {})
        gpu = stored.get("gpu", gpu)
        config = config.model_copy(update=stored | {"run": name, "gpu": gpu})
        priced = config.model_copy(update={"max_usd": capped(config.max_usd)})
        priced.require_useful_cap()
        limits = priced.limits(rented=True)
        say(
            f"Run {config.run} on {gpu}, with {config.host()}, costs {3600 * limits.usd_per_second:.2f} USD an hour. "
            f"The whole cap buys {limits.seconds_affordable(Ledger()) / 3600:.2f} hours."
        )
        return spawn_conductor(backend, job.but(flags=self.upload(config, backend)))

    def upload(self, config: Config, backend: Backend) -> Json:
        args, keys = keys_as_variables(config.args)
        os.environ.update(keys)  # from where they travel as a secret
        flags = super().upload(config.model_copy(update={"args": args}), backend)
        if text := config.requirements_text():  # as one file, with all that it includes
            flags["requirements"] = upload_text(text, "requirements.txt", backend.data, backend.home / "data")
        return flags

    def on_cpu(self, config: Config, workspace: Workspace) -> Answer:
        config, result = prepare_script(config, workspace)
        if result:
            return Answer(result=result)
        return Answer(flags=config.given(), host=config.host())

    def on_gpu(self, config: Config, workspace: Workspace) -> Result:
        return attempt_script(config, workspace)


STAGE = register(
    _ScriptStage(
        name="run_script",
        about=__doc__,
        config=Config,
        run=run_script,
        result=ScriptResult,
        requires=Requirements("run_script_on_gpu", gpu=True),
        sample_titles={"output": "The end of its output"},
    )
)
