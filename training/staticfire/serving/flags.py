"""Defines the flags of the serve stage."""

import os
import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, SecretStr, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Flags, Text, build_config
from staticfire.config.workspace import Workspace
from staticfire.models.decoding.flags import Mode
from staticfire.train.inference import InferenceFlags, ModelFlags

KEY_VARIABLE = "STATICFIRE_API_KEY"
MOST_RUNS = 32
"""Every token pays for the ranks of all adapters."""


class EndpointFlags(Flags):
    """The endpoint on Modal."""

    idle_seconds: Annotated[int, Field(ge=2, le=1200)] = 60
    """How long a container waits for another request before it ends. That time is billed."""
    key_secret: Text | None = None
    """Take the key from the Modal secret of this name, which holds it as STATICFIRE_API_KEY."""
    proxy_auth: bool = True
    """Modal turns away requests without a proxy token. Under --no-proxy-auth, any stranger can start the GPU."""


class ServerFlags(EndpointFlags, InferenceFlags):
    """Server."""

    repeatable: ClassVar[tuple[str, ...]] = ("run",)

    other_runs: Text | None = None
    """More LoRA runs on the same base, with spaces between them. Repeating --run gives the same."""
    host: Text = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key."""
    port: Annotated[int, Field(ge=0, le=65_535)] = 8000
    """0 takes any free one."""
    api_key: Annotated[SecretStr | None, Field(exclude=True)] = None
    """What clients must send as their key. Prefer $STATICFIRE_API_KEY, which `ps` and a shell's history do not show."""
    name: Text | None = None
    """What clients call the model, or the name of an endpoint with several runs. Without it: --run or --model."""
    mode: Mode | None = None
    """ar, diffusion or speculative, for a request that names none. Without it: what the model was trained for."""
    slots: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The most answers that are written at once, in one batch. Without it: 16, or on CUDA as many as fit, up to 256."""
    max_queue: Annotated[int, Field(ge=0, le=100_000)] = 128
    """The most answers that wait for a slot. A request beyond that gets the status 429."""
    max_request_bytes: Count = 1_000_000
    """A larger request gets the status 413."""

    @model_validator(mode="before")
    @classmethod
    def _several_runs(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(runs := values.get("run"), list | tuple) and runs):
            return values
        others = " ".join(map(str, [*runs[1:], *filter(None, [values.get("other_runs")])]))
        return values | {"run": runs[0], "other_runs": others or None}

    @model_validator(mode="after")
    def _distinct_runs(self) -> Self:
        if self.other_runs and not self.run:
            raise ValueError("Only runs can share a server. Name each with --run, and drop --model.")
        try:
            names = [self.run, *(each.run for each in self.others())]
        except InputError as error:
            raise ValueError(str(error)) from None
        if len(set(names)) < len(names) or len(names) > MOST_RUNS:
            raise ValueError(f"Clients pick a run by its name, so name each once, and {MOST_RUNS} at most.")
        return self

    def others(self) -> list[ModelFlags]:
        return [build_config(ModelFlags, {"run": name}) for name in (self.other_runs or "").split()]

    def models(self) -> list[ModelFlags]:
        return [self, *self.others()]

    def pinned(self, workspace: Workspace) -> Self:
        """Pins each run to one checkpoint. A promoted name stays, because the server follows it."""

        def kept(named: ModelFlags) -> ModelFlags:
            pinned = ModelFlags.pinned(named, workspace)
            return pinned if pinned.run == named.run else named

        others = [
            f"{each.run}@{each.checkpoint}" if each.checkpoint else str(each.run) for each in map(kept, self.others())
        ]
        return self.model_copy(update={"checkpoint": kept(self).checkpoint, "other_runs": " ".join(others) or None})

    @property
    def model_names(self) -> list[str]:
        """Returns what clients may send as `model`."""
        return [str(each.run) for each in self.models()] if self.other_runs else [self.served_name]

    @property
    def served_name(self) -> str:
        return str(self.name or self.run or self.model)

    def key(self) -> str | None:
        key = os.environ.get(KEY_VARIABLE) if self.api_key is None else self.api_key.get_secret_value()
        # An empty key is most likely a variable that was never set, and must not open the server.
        if key is not None and not re.fullmatch(r"[!-~]+", key):
            source = KEY_VARIABLE if self.api_key is None else "--api-key"
            raise InputError(f"{source} is empty, or has a space or a character beyond ASCII. No client can send that.")
        return key

    def key_of_endpoint(self) -> str | None:
        """Returns the key that a container checks. A proxy token is Modal's to check, and may not be passed on."""
        key = self.key()
        return None if self.proxy_auth and key and re.fullmatch(r"wk-[^.]+\.ws-.+", key) else key
