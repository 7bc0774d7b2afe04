"""Run a Staticfire stage on this machine, look at runs, or supervise a campaign."""

import argparse
import contextlib
import functools
import io
import json
import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

from staticfire import __version__
from staticfire.cli import handing_over
from staticfire.cli.control import Here, OnModal, Place, ask_to_remove, locate, log_of, remove, stop
from staticfire.cli.listing import History, fetch_model, list_runs, runs_lines
from staticfire.cli.promoting import change_name, promote_run, promoted_lines, promoted_names, show_history
from staticfire.cli.report import report_page
from staticfire.cloud.billing import billed_by_launch
from staticfire.cloud.stage import all_stages, find_stage
from staticfire.config.console import emitting, printable, say, warn, write_line
from staticfire.config.errors import InputError, RunError, StaticfireError
from staticfire.config.extras import naming_missing_extras
from staticfire.config.flags import add_arguments, build_config, no_such_flag, warn_of_repeats
from staticfire.config.results import Result
from staticfire.config.storage import Json, write_atomically
from staticfire.config.workspace import Workspace
from staticfire.engine.stopping import exit_quickly
from staticfire.models.base import run_names
from staticfire.serving import endpoints

Answer = tuple[Json, str]
"""A command's result, as JSON and as text."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def build_parser(words: Sequence[str] = ()) -> argparse.ArgumentParser:
    """Builds the argument parser. `words` is the command line, since a task file that it names may add flags."""
    parser = _Parser(prog="staticfire", description=__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"staticfire {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def add_command(name: str, about: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
        return command

    for name, stage in all_stages().items():
        command = add_command(name, (stage.about or name).splitlines()[0])
        command.usage = "%(prog)s [flags]"
        command.add_argument("--config", metavar="FILE", help="Flags in a TOML or JSON file. Those given here win.")
        own, *others = stage.flag_groups(words[1:]) if words and words[0] == name else [stage.config]
        add_arguments(command, own)
        for group in others:
            add_arguments(command, group, taken=own.model_fields)

    for name, work in handing_over.COMMANDS.items():
        commands.add_parser(name, help=work.__doc__, description=work.__doc__)

    runs = add_command(
        "runs", "List the runs here, and the runs and endpoints on Modal, or fetch a finished model from Modal."
    )
    runs.add_argument("--local", action="store_true", help="Do not ask Modal.")
    runs.add_argument("--fetch", metavar="NAME", help="Download this run's model from Modal.")
    runs.add_argument("--export", action="store_true", help="Download what the export stage wrote instead.")
    runs.add_argument("--out", type=Path, help="The new folder for it. Default: $STATICFIRE_HOME/models/NAME.")

    report = add_command("report", "Write one self-contained HTML page about one run or several.")
    report.add_argument("names", nargs="*", metavar="NAME", help="A run, or modal:NAME. Default: every local run.")
    report.add_argument("--run", action="append", default=[], metavar="NAME", help="The same, as a flag.")
    report.add_argument("--out", type=Path, default=Path("report.html"), help="Default: report.html.")

    a_run = "A run, or modal:NAME for the one on Modal if this machine has that name too."
    logs = add_command("logs", "Show what a run has printed.")
    logs.add_argument("name", metavar="NAME", help=a_run)
    logs.add_argument("--follow", "-f", action="store_true", help="Go on showing it until the run ends.")
    stopping = add_command("stop", "Have a run save and pause, or stop an endpoint on Modal.")
    stopping.add_argument("name", metavar="NAME", help=f"{a_run} An endpoint is {endpoints.PREFIX}NAME.")
    rm = add_command("rm", "Remove runs, and say what that frees.")
    rm.add_argument("names", nargs="+", metavar="NAME", help=a_run)
    rm.add_argument("--yes", "-y", action="store_true", help="Do not ask.")
    cleaning = add_command("clean", "List the uploads and prepared data that no run needs, and remove them.")
    cleaning.add_argument("--yes", "-y", action="store_true", help="Do not ask.")
    cleaning.add_argument("--local", action="store_true", help="Leave Modal alone.")

    promoting = add_command("promote", "Make a name stand for a run's model. Without a run: show the names.")
    promoting.add_argument("run", nargs="?", metavar="RUN", help=f"{a_run} RUN@STEP is one of its checkpoints.")
    promoting.add_argument("--as", metavar="NAME", help="The name. By itself, this shows its history.")
    change = promoting.add_mutually_exclusive_group()
    change.add_argument("--back", action="store_true", help="Return the name to the model that it had before.")
    change.add_argument("--remove", action="store_true", help="Remove the name and its history. The runs stay.")
    config = add_command("config", "Print the TOML that --config takes to repeat a run.")
    config.add_argument("name", metavar="NAME", help=a_run)

    campaign = add_command("campaign", "Train to a token target across platforms, unattended.")
    actions = ["plan", "run", "tick", "status", "pause", "resume", "fetch"]
    campaign.add_argument("action", choices=actions, help="run supervises in the foreground; tick takes one step.")
    campaign.add_argument(
        "--file", "--config", type=Path, default=Path("campaign.toml"), help="Default: campaign.toml."
    )
    campaign.add_argument("--poll-seconds", type=float, default=60, help="Between the ticks of run. Default: 60.")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    text = ""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # samples may hold what the locale cannot
    exit_quickly()
    previous = signal.signal(signal.SIGTERM, _interrupt)
    try:
        if argv and argv[0] in handing_over.COMMANDS and not _asks_for_our_help(argv):
            handing_over.COMMANDS[argv[0]](argv[1:])
        arguments = _parse(argv)
        logs = functools.partial(_logs, out=sys.stdout)
        commands = {"runs": _runs, "report": _report, "campaign": _campaign, "logs": logs, "stop": _stop, "rm": _remove}
        commands |= {"clean": _clean, "promote": _promote, "config": _config}
        command: Any = commands.get(arguments.command, functools.partial(_stage, out=sys.stdout))
        # Whatever a library prints is not the result.
        with contextlib.redirect_stdout(sys.stderr), naming_missing_extras(arguments.command):
            result, text = command(arguments)
    except StaticfireError as error:
        result = error.as_result()
    except OSError as error:
        result = RunError(str(error)).as_result()
    except KeyboardInterrupt as interrupt:  # outside training, where there is nothing to save
        result = {"status": "interrupted", "reason": str(interrupt) or "SIGINT"}
        say("Interrupted.")
    except Exception as error:  # noqa: BLE001 - a bug: show all of it, and still keep the promise of --json
        traceback.print_exc()
        result = RunError(f"Unexpected {error!r}").as_result()
    finally:
        signal.signal(signal.SIGTERM, previous)

    if "error" in result:
        say(f"error: {result['error']}")
    if "--json" in argv:
        write_line(json.dumps(result), sys.stdout)
    elif text:
        write_line(printable(text), sys.stdout)
    return Result.model_construct(**result).exit_code  # a campaign has statuses of its own


def _asks_for_our_help(argv: Sequence[str]) -> bool:
    return argv[0] != "harness" and list(argv[1:]) in (["--help"], ["-h"])


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    arguments, unknown = build_parser(argv).parse_known_args(argv)
    if unknown:
        raise no_such_flag(unknown[0], vars(arguments).keys() - {"command"})
    if arguments.command != "report":  # whose --run may be repeated
        names = [word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")]
        names = [name if name in arguments else name.removeprefix("no_") for name in names if " " not in name]
        stage = all_stages().get(arguments.command)
        warn_of_repeats(names, stage.config.repeatable if stage else ())
    return arguments


def _stage(arguments: argparse.Namespace, out: TextIO) -> Answer:
    stage = find_stage(arguments.command)
    values = {name: value for name, value in vars(arguments).items() if name not in ("command", "json", "config")}
    printed = out if stage.prints and not arguments.json else sys.stderr
    with emitting(arguments.json, out), contextlib.redirect_stdout(printed):
        result = stage(build_config(stage.config, values, arguments.config), Workspace())
    return result.as_json(), "" if result.error else stage.summary(result)


def _runs(arguments: argparse.Namespace) -> Answer:
    workspace = Workspace()
    if arguments.fetch:
        if not (modal := OnModal.if_logged_in(workspace)):
            raise InputError("--fetch needs a Modal login. Run `modal setup`.")
        out = arguments.out or workspace.home / "models" / (arguments.fetch + ("-export" if arguments.export else ""))
        result = fetch_model(arguments.fetch, out, modal.runs, arguments.export)
        return result, f"Model: {result['model']}"
    modal = None
    if not arguments.local:
        modal = OnModal.if_logged_in(workspace)
        say("Asking Modal; --local skips that." if modal else "Not logged in to Modal, so only local runs are listed.")
    try:
        result = (
            list_runs(workspace, modal.runs, modal.is_running, billed_by_launch)
            if modal
            else list_runs(workspace, None)
        )
        if modal and (served := endpoints.overviews(modal.runs)):
            result["endpoints"] = served
        if promoted := promoted_names([Here(workspace), *filter(None, [modal])]):
            result["promoted"] = promoted
    except StaticfireError as error:
        warn(f"{error} Only local runs are listed.")
        result = list_runs(workspace, None)
    lines = runs_lines(result) + promoted_lines(result.get("promoted", []))
    return result, "\n".join(lines + endpoints.overview_lines(result.get("endpoints", [])))


def _report(arguments: argparse.Namespace) -> Answer:
    workspace = Workspace()
    named = [name for value in arguments.names + arguments.run for name in value.split(",")]
    if not (names := named or run_names(workspace)):
        raise InputError(f"There are no runs in {workspace.runs}. Train one, or name one on Modal as modal:NAME.")
    found: dict[tuple[str, str], History] = {}
    for place, name in (locate(name, workspace) for name in names):
        try:
            found |= {(place.label, run.name): run for run in _with_parts(place, name)}
        except InputError as error:
            if named or len(names) == 1:
                raise
            warn(f"{error} The report leaves {name} out.")
    wholes = [run for run in found.values() if run.record.members or run.pipeline]
    page = report_page([run for run in found.values() if not (run.record.members or run.pipeline)], wholes)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(arguments.out, page.encode(errors="backslashreplace"))
    return {"status": "finished", "runs": names, "report": str(arguments.out)}, f"Wrote {arguments.out}"


def _with_parts(place: Place, name: str) -> list[History]:
    """Returns a run with the trials of a sweep, or with the runs of a pipeline's present steps."""
    run = place.history(name)
    parts = [step.run for step in run.pipeline.steps] if run.pipeline else run.record.members
    return [run, *(each for part in parts if part in place.names() for each in _with_parts(place, str(part)))]


def _logs(arguments: argparse.Namespace, out: TextIO) -> Answer:
    place, name = locate(arguments.name, Workspace())
    pieces = log_of(place, name, arguments.follow)
    if arguments.json:
        return {"status": "finished", "run": name, "log": "".join(pieces)}, ""
    for piece in pieces:
        write_line(printable(piece), out, end="")
    return {"status": "finished"}, ""


def _stop(arguments: argparse.Namespace) -> Answer:
    if arguments.name.startswith(endpoints.PREFIX):
        if not (modal := OnModal.if_logged_in(Workspace())):
            raise InputError("Endpoints are on Modal, which needs a login. Run `modal setup`.")
        return endpoints.stop_endpoint(arguments.name.removeprefix(endpoints.PREFIX), modal.runs)
    result, text = stop(*(found := locate(arguments.name, Workspace())))
    return result, " ".join([text, *(f"It is still served: `stop {name}` ends that." for name in _served(*found))])


def _served(place: Place, run: str) -> list[str]:
    return endpoints.serving_run(run, place.runs) if isinstance(place, OnModal) else []


def _remove(arguments: argparse.Namespace) -> Answer:
    for place, name in (found := [locate(name, Workspace()) for name in arguments.names]):
        if served := _served(place, name):
            raise InputError(f"Run {name} is being served. `stop {served[0]}` ends that.")
    return remove(found, lambda: arguments.yes or ask_to_remove())


def _clean(arguments: argparse.Namespace) -> Answer:
    from staticfire.cli.cleaning import clean

    workspace = Workspace()
    modal = None if arguments.local else OnModal.if_logged_in(workspace)
    return clean([Here(workspace), *([modal] if modal else [])], lambda: arguments.yes or ask_to_remove())


def _promote(arguments: argparse.Namespace) -> Answer:
    workspace = Workspace()
    name = getattr(arguments, "as")
    if arguments.back or arguments.remove:
        if bool(name) == bool(arguments.run):
            raise InputError("--back and --remove take only the name, as in `promote --back --as prod`.")
        return change_name(name or arguments.run, arguments.back, workspace)
    if arguments.run and not name:
        raise InputError(f"Give the name that it is to have, as in `promote {arguments.run} --as prod`.")
    if name:
        return promote_run(arguments.run, name, workspace) if arguments.run else show_history(name, workspace)
    names = promoted_names([Here(workspace), *filter(None, [OnModal.if_logged_in(workspace)])])
    return {"status": "finished", "promoted": names}, "\n".join(promoted_lines(names)) or "No run is promoted."


def _config(arguments: argparse.Namespace) -> Answer:
    from staticfire.cli.recipes import recipe_file

    place, name = locate(arguments.name, Workspace())
    return recipe_file(place.history(name))


def _campaign(arguments: argparse.Namespace) -> Answer:
    from staticfire.campaign.commands import command

    if not 0 < arguments.poll_seconds <= 86_400:
        raise InputError("--poll-seconds must be above 0, and a day at most.")
    return command(arguments.action, arguments.file, arguments.poll_seconds, Workspace())


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt("SIGTERM")
