"""This module reads a `modal run` command line, before Modal parses it, to learn which functions and machines it needs.

Modal builds the image of every declared function before it calls an entrypoint, and fixes a cluster's machines when
its function is declared. So modal_app.py has to know both while it is being imported.
"""

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from staticfire.cloud.paid_calls import CLUSTER, PREPARE, TOKENIZE
from staticfire.cloud.stage import Stage
from staticfire.config.errors import InputError
from staticfire.config.flags import F, Flags, build_config, is_switch, no_such_flag, warn_of_repeats
from staticfire.config.storage import Json

_TARGET = re.compile(r"(?:.*[/\\.])?modal_app(?:\.py)?::(?:app\.)?(\w+)")
_DETACH = re.compile(r"--detach|-[qim]*d\w*")


@dataclass(frozen=True)
class Command:
    functions: frozenset[str] | None = None
    """These name the functions to declare. None means all, as for `modal deploy` or a program that imports the app."""
    detached: bool = False
    nodes: int = 1
    gpus: str = "H100:8"
    """Each node has these GPUs, if there are several nodes."""
    flags: Json = field(default_factory=dict)
    """The command gives these flags. They decide a cluster's credentials, and the image of a script."""
    flag_groups: Mapping[str, list[type[Flags]]] = field(default_factory=dict)
    """This maps the name of the command's stage to the flags that it may use."""
    repeated: Json = field(default_factory=dict)
    """This keeps all values of a repeated flag such as --data, because Modal's parser passes on only the last."""

    def declares(self, function: str) -> bool:
        return self.functions is None or (PREPARE if function == TOKENIZE else function) in self.functions

    def require_declared(self, stage: Stage[F, Any], config: F) -> None:
        """Checks the flags, as Modal parsed them, against what was declared."""
        missing = [name for name in stage.functions(config) if not self.declares(name)]
        flags = config.given()
        if flags.get("nodes", 1) > 1 and (flags["nodes"], flags["gpu"]) != (self.nodes, self.gpus):
            missing.append("a cluster of this size and GPU")
        if stage.image_flags(config)["requirements"] != self.flags.get("requirements"):
            missing.append("an image with these requirements")
        if missing:
            raise InputError(
                f"The app was declared without {missing[0]}, which this job needs. "
                f"Launch it as `staticfire launch {stage.name}`, followed by its flags."
            )


def read_command(words: Sequence[str], stages: Mapping[str, Stage[Any, Any]]) -> Command:
    """Works out what a command needs from its `words`, which are `sys.argv`."""
    at, target = next(((at, match[1]) for at, word in enumerate(words) if (match := _TARGET.fullmatch(word))), (0, ""))
    if "run" not in words[:at] or target not in (*stages, "gpu_check"):
        return _other_program(words)
    detached = any(_DETACH.fullmatch(word) for word in words[:at])
    if target == "gpu_check":
        return Command(frozenset({"check_on_gpu"}), detached)
    stage = stages[target]
    words = words[at + 1 :]
    values = _values(iter(words), groups := stage.flag_groups(words))
    repeated = {name: value for name, value in values.items() if isinstance(value, list)}
    idle = Command(frozenset(), detached, flag_groups={target: groups}, repeated=repeated)
    try:
        config = build_config(stage.config, values, values.pop("config", None))
        functions = frozenset() if config.given().get("dry_run") else stage.functions(config)
        flags = config.given() | (stage.image_flags(config) if functions else {})
    except InputError:  # the entrypoint meets the same error and shows it, with no image built first
        return idle
    command = replace(idle, functions=functions, flags=flags)
    return replace(command, nodes=flags["nodes"], gpus=flags["gpu"]) if CLUSTER in functions else command


def _other_program(words: Sequence[str]) -> Command:
    """A program that imports the app gets every function, and the cluster too if its own command has --nodes."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--nodes", "--gpu", "--wandb"):
        parser.add_argument(name, nargs="?", default="", const="")
    given = parser.parse_known_args(words[1:])[0]
    if not given.nodes.isdecimal():
        return Command()
    tracking = {"wandb": given.wandb} if given.wandb else {}
    return Command(nodes=int(given.nodes), gpus=given.gpu.upper() or Command.gpus, flags=tracking)


def _values(words: Iterator[str], groups: list[type[Flags]]) -> Json:
    """Parses flags as Modal does: one that is no switch takes the next word, even if that looks like a flag."""
    fields = {name: info for group in groups for name, info in group.model_fields.items()}
    switches = {"json", "help", *(name for name, info in fields.items() if is_switch(info))}
    given: list[tuple[str, object]] = []
    for word in words:
        name, equals, value = word.removeprefix("--").partition("=")
        name = name.replace("-", "_")
        if name in switches or name.removeprefix("no_") in switches:
            given.append((name if name in switches else name.removeprefix("no_"), name in switches))
        elif name in (*fields, "config"):
            given.append((name, value if equals else next(words, None)))
        elif name and word.startswith("--"):
            raise no_such_flag(word, fields)
    repeatable = groups[0].repeatable
    warn_of_repeats([name for name, _ in given], repeatable)
    values = {name: value for name, value in given if name not in ("json", "help")}
    every = {name: [value for other, value in given if other == name] for name in repeatable}
    return values | {name: found for name, found in every.items() if len(found) > 1}
