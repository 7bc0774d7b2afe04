"""The Modal backend declares the functions that a command needs, calls them, and builds the entrypoints."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import modal
import modal.experimental
from modal.exception import InputCancellation, InvalidError, NotFoundError

from staticfire.cloud.billing import APP_TAGS, LAUNCH_TAG
from staticfire.cloud.calls import Answer, Job, WebFunction
from staticfire.cloud.command_line import Command, read_command
from staticfire.cloud.conductor import launch
from staticfire.cloud.on_modal import (
    ConnectionLostError,
    VolumeFiles,
    stop_deployed_app,
    translated_errors,
    wait_for_answer,
)
from staticfire.cloud.paid_calls import CONDUCTOR
from staticfire.cloud.stage import all_stages, find_stage
from staticfire.cloud.volume_workspace import SharedDict, VolumeWorkspace
from staticfire.config.console import say
from staticfire.config.errors import InputError, StaticfireError
from staticfire.config.flags import build_config, is_switch
from staticfire.config.results import Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.costs.prices import Host
from staticfire.engine.stopping import exit_quickly
from staticfire.runs.files import Files


@contextmanager
def errors_end_the_command() -> Iterator[None]:
    """Exits with a plain message on an error while modal_app.py is imported, where Modal would show a traceback."""
    try:
        with translated_errors():
            yield
    except StaticfireError as error:
        say(f"error: {error}")
        raise SystemExit(error.exit_status) from None


class ModalBackend:
    def __init__(self, app: modal.App, home: PurePosixPath, volumes: Mapping[str, modal.Volume], shared: Any) -> None:
        self.app = app
        self.home = home
        self._volumes = volumes
        self.shared: SharedDict = shared
        self.data: Files = VolumeFiles(str(volumes["data"].name))
        self.runs: Files = VolumeFiles(str(volumes["runs"].name))
        self.functions: dict[str, Any] = {}
        self._web: dict[str, tuple[Callable[[], Any], Json]] = {}
        self._not_needed = modal.App("staticfire-not-needed")  # never run, so its functions' images are never built
        with errors_end_the_command():
            # A container declares every function, since it only has to find its own and those that it calls.
            self.command = read_command(sys.argv, all_stages()) if modal.is_local() else Command(nodes=2)

    def function(self, **options: Any) -> Callable[[Any], Any]:
        """Acts as `app.function` only if this command may call the function, since Modal builds each declared image."""

        def declare(work: Callable[..., Json]) -> Any:
            app = self.app if self.command.declares(work.__name__) else self._not_needed
            return self.functions.setdefault(work.__name__, app.function(**options)(work))

        return declare

    def web_function(self, **options: Any) -> Callable[[Any], Any]:
        """Registers an ASGI app's factory. Only `deploy` declares it to Modal, so no other app has a public URL."""
        return lambda make_app: self._web.setdefault(make_app.__name__, (make_app, options))[0]

    def require_secret(self, name: str, variable: str | None = None) -> None:
        with translated_errors():
            try:
                modal.Secret.from_name(name, required_keys=[variable] if variable else []).hydrate()
            except (InvalidError, NotFoundError) as error:
                advice = f"`modal secret create {name} {variable or 'NAME'}=KEY` makes it"
                which = f"{name!r} with {variable}" if variable else repr(name)
                raise InputError(f"Modal has no secret {which}: {error} {advice}.") from error

    def deploy(self, function: str, web: WebFunction) -> str:
        make_app, options = self._web[function]
        app = modal.App(web.app, tags=APP_TAGS | {LAUNCH_TAG: web.launch})
        secrets = [modal.Secret.from_dict(dict(web.env)), *map(modal.Secret.from_name, filter(None, [web.secret]))]
        options = options | web.host.options() | {"gpu": web.gpu, "secrets": secrets}
        options |= {"single_use_containers": False, "max_containers": 1, "scaledown_window": web.idle_seconds}
        asgi = modal.asgi_app(requires_proxy_auth=web.proxy_auth)(make_app)
        declared: Any = app.function(**options)(modal.concurrent(max_inputs=web.inputs)(asgi))
        with translated_errors():
            app.deploy(strategy="recreate")  # or else the old container goes on, with the old key and the old cap
            return str(declared.get_web_url())

    def stop_app(self, name: str) -> None:
        stop_deployed_app(name)

    def retire_container(self) -> None:
        with translated_errors():
            modal.experimental.stop_fetching_inputs()

    def default_gpu(self, function: str) -> str:
        return self.functions[function].info().gpus[0][0]

    def default_gpus(self) -> dict[str, str]:
        """Returns the default GPU of each stage, by the stage's name."""
        needs = {name: stage.requires for name, stage in all_stages().items() if stage.requires.gpu}
        return {
            name: self.default_gpu(each.function) for name, each in needs.items() if each.function in self.functions
        }

    def scheduled(self, cron: str, environment: Mapping[str, str]) -> Json:
        return {"schedule": modal.Cron(cron), "secrets": [modal.Secret.from_dict(dict(environment))]}

    def spawn(
        self, function: str, job: Job, host: Host | None, gpu: str | None, timeout: int | None, env: Mapping[str, str]
    ) -> str:
        called = self.functions[function]
        if host:  # `with_options` replaces the resources as a whole
            named = job.flags["secret"].split(",") if job.flags.get("secret") and function != CONDUCTOR else []
            secrets = [modal.Secret.from_dict(dict(env)), *map(modal.Secret.from_name, named)] if env or named else None
            called = called.with_options(gpu=gpu, timeout=timeout, secrets=secrets, **host.options())
        with translated_errors():
            return called.spawn(job.as_json()).object_id

    def map(
        self, function: str, jobs: Sequence[Job], host: Host, containers: int, env: Mapping[str, str]
    ) -> Iterator[Answer]:
        secrets = [modal.Secret.from_dict(dict(env))] if env else None
        called = self.functions[function].with_options(max_containers=containers, secrets=secrets, **host.options())
        with translated_errors():
            yield from map(Answer.model_validate, called.map([job.as_json() for job in jobs], order_outputs=False))

    def wait(self, call_id: str, if_timed_out: str | None = None) -> Answer:
        patience = 15 if modal.is_local() else 600  # nobody is there to launch a conductor again
        return Answer.model_validate(wait_for_answer(call_id, patience, if_timed_out))

    def tag(self, launch: str) -> None:
        with translated_errors():
            self.app.set_tags(APP_TAGS | {LAUNCH_TAG: launch})

    def call_id(self) -> str:
        return str(modal.current_function_call_id() or os.environ.get("MODAL_TASK_ID"))  # an endpoint starts in no call

    def workspace(self, launch: str, deadline: float | None = None) -> Workspace:
        self._volumes["runs"].reload()
        exit_quickly()
        return VolumeWorkspace(Path(self.home), self._volumes, self.shared, self.call_id(), launch, deadline)

    def interruption(self, signal_name: str) -> BaseException:
        return InputCancellation() if signal_name == "SIGUSR1" else KeyboardInterrupt()

    def follow(self, spawn: Callable[[], str], if_timed_out: str | None = None) -> Answer:
        """Starts a job, and waits for the answer of its last call."""
        answer = Answer()
        try:
            with translated_errors():
                answer = Answer(next_call=spawn())
            while answer.next_call:
                answer = self.wait(answer.next_call, if_timed_out)
        except ConnectionLostError as error:
            raise error.for_job(str(self.app.app_id), self.command.detached, bool(answer.next_call)) from error
        return answer

    def entrypoints(self) -> dict[str, Callable[..., str]]:
        """Returns, by name, the entrypoint of each stage that runs on Modal and whose function has been declared."""
        stages = [stage for stage in all_stages().values() if stage.runs_on_modal]
        known = {None, *self.functions, *self._web}
        return {stage.name: self.entrypoint(stage.name) for stage in stages if stage.requires.function in known}

    def entrypoint(self, name: str) -> Callable[..., str]:
        """Returns a local entrypoint whose parameters are the stage's flags."""
        stage = find_stage(name)

        def run(values: Json) -> Result:
            file = values.pop("config")
            config = build_config(stage.config, values | self.command.repeated, file)
            if config.given().get("dry_run"):
                return stage(config, Workspace())
            self.command.require_declared(stage, config)
            return launch(stage, config, self, self.follow)

        def entrypoint(**values: Any) -> str:
            as_json = values.pop("json")
            return conclude(lambda: run(values), None if as_json else stage.summary)

        # Parameters are strings, so that only the config checks them, and None for a flag that was not given.
        types: Json = {"config": str | None, "json": bool | None}
        for group in self.command.flag_groups.get(stage.name, [stage.config]):
            types |= {key: bool | None if is_switch(field) else str | None for key, field in group.model_fields.items()}
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [inspect.Parameter(key, keyword, default=None, annotation=kind) for key, kind in types.items()]
        entrypoint.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        entrypoint.__annotations__ = types
        entrypoint.__name__ = entrypoint.__qualname__ = stage.name
        return self.app.local_entrypoint(name=stage.name)(entrypoint)


def conclude(work: Callable[[], Result], summary: Callable[[Result], str] | None) -> str:
    """Shows a result, as JSON if there is no `summary`. Returns it for --write-result, or exits with its status."""
    try:
        with translated_errors():
            result = work()
    except StaticfireError as error:
        result = Result.of_error(error)
    for message in filter(None, [result.error, result.upload_error]):
        say(f"error: {message}")
    if not (summary and result.error):
        print(summary(result) if summary else json.dumps(result.as_json()))
    if result.exit_code:
        raise SystemExit(result.exit_code)
    return json.dumps(result.as_json())
