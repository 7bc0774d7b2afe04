"""The schema of campaign.toml, and loading and checking that file."""

import glob
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, model_validator

from staticfire.cloud.billing import use_live_rates
from staticfire.cloud.stage import all_stages, find_stage
from staticfire.cloud.uploads import PATH_FLAGS, map_paths
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Positive, Text, build_config, did_you_mean, read_settings
from staticfire.config.hub import REPO_ID
from staticfire.config.storage import Json, json_sha256
from staticfire.config.tables import Cron, Name, TomlTable, parse_table
from staticfire.costs.prices import LIVE_RATES, Prices, checked_gpus, parse_gpus
from staticfire.data.readers.decoding import DataFile
from staticfire.engine.flags import TARGETS, Device, RunFlags
from staticfire.grading.flags import MetricFlags
from staticfire.train.config import RunConfig

SESSION_HOURS = {"kaggle": 12.0, "tpu": 9.0, "modal": 23.0, "local": 24.0 * 7}
"""The longest session that each platform allows."""
KERNEL_EXIT_SECONDS = 300
"""The time between a Kaggle job's deadline and its kernel's timeout, in which the kernel leaves its output."""
_DEFAULT_SESSION_HOURS = SESSION_HOURS | {"kaggle": 11.5, "tpu": 8.5, "modal": 6.0, "local": 6.0}
_DEFAULT_CRON_USD = 10.0
_PER_JOB = (
    "log_every",
    "eval_every",
    "eval_tokens",
    "ckpt_every",
    "ckpt_minutes",
    "precision",
    "micro_batch",
    "grad_ckpt",
    "compile",
    "cuda_graphs",
    "deterministic",
    "fsdp",
    "stop_diverged",
    "metric",
    "reward_timeout",
)


def _store(text: str) -> str:
    if text.startswith("hf:") and not re.fullmatch(f"hf:{REPO_ID}", text, re.ASCII):
        raise ValueError("write a Hub repo as hf:OWNER/NAME")
    if text.startswith("modal:") and not re.fullmatch(r"modal:[\w.-]{1,63}", text, re.ASCII):
        raise ValueError("write a volume as modal:NAME")
    if "://" in text:
        raise ValueError("give hf:OWNER/NAME, modal:VOLUME or a folder")
    return text


Usd = Annotated[float, Field(ge=0)]


class PlatformSpec(TomlTable):
    kind: Literal["kaggle", "modal", "local"]
    accelerator: Literal["gpu", "tpu"] | None = None
    gpu: Annotated[Text | None, AfterValidator(checked_gpus)] = None
    device: Device | None = None
    hours_per_week: Positive | None = None
    session_hours: Positive | None = None
    tokens_per_second: Positive | None = None

    @model_validator(mode="after")
    def _own_keys(self) -> Self:
        for key, kind in {"accelerator": "kaggle", "gpu": "modal", "device": "local"}.items():
            if getattr(self, key) and self.kind != kind:
                raise ValueError(f"{key} is for the kind {kind}")
        if self.kind == "modal" and parse_gpus(self.gpu or "auto")[0] == "auto":
            raise ValueError('Modal needs a gpu, such as "A100"')
        if (self.session_hours or 0) > (most := SESSION_HOURS[self._limits]):
            raise ValueError(f"a session there has {most:g} hours at most")
        return self

    @property
    def name(self) -> str:
        return "-".join(filter(None, [self.kind, self.gpu, "tpu" if self.accelerator == "tpu" else ""]))

    @property
    def session_seconds(self) -> float:
        asked = 3600 * (self.session_hours or _DEFAULT_SESSION_HOURS[self._limits])
        return min(asked, self.longest_kernel_timeout - KERNEL_EXIT_SECONDS) if self.kind == "kaggle" else asked

    @property
    def longest_kernel_timeout(self) -> int:
        """The longest timeout that Kaggle accepts, in seconds. It must be below Kaggle's session limit."""
        return round(3600 * SESSION_HOURS[self._limits]) - 60

    @property
    def _limits(self) -> str:
        return "tpu" if self.accelerator == "tpu" else self.kind


class Recurring(TomlTable):
    name: Name
    stage: str
    flags: Json
    on: Literal["modal", "local"] = "modal"
    promote: Json | bool = True
    """evaluate's flags for comparing a new model with the current one, or false to replace that in any case."""


class Spec(TomlTable):
    """The content of campaign.toml. campaign.example.toml explains each key."""

    name: Name
    schedule: Cron = "*/15 * * * *"
    webhook: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    recurring: list[Recurring] = []
    cron_usd: Positive | None = None

    stage: str | None = None
    flags: Json = {}
    tokens: Count | None = None
    parent_tokens: Count | Literal[0] | None = None
    max_usd: Usd | None = None
    weekly_usd: Usd | None = None
    store: Annotated[Text, AfterValidator(_store)] | None = None
    platforms: list[PlatformSpec] = []
    prices: Text | None = None
    keep_checkpoints: Annotated[Count, Field(ge=2)] = 3
    sync_minutes: Positive = 60.0
    hung_minutes: Annotated[float, Field(ge=0.2)] = 30.0
    min_session_minutes: Positive = 10.0

    @model_validator(mode="after")
    def _whole(self) -> Self:
        campaign = {"stage": self.stage, "tokens": self.tokens, "store": self.store, "platforms": self.platforms}
        if (any(campaign.values()) or not self.recurring) and not all(campaign.values()):
            raise ValueError(f"a campaign needs {', '.join(key for key, value in campaign.items() if not value)}")
        for names in ([each.name for each in self.platforms], [each.name for each in self.recurring]):
            if twice := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"{twice[0]} is listed twice")
        if any(platform.kind == "modal" for platform in self.platforms) and self.max_usd is None:
            raise ValueError("Modal costs money, so the campaign needs a max_usd")
        return self

    @property
    def cron_cap(self) -> float:
        """The most that the ticks of one deployment may cost."""
        return self.cron_usd or max(self.max_usd or 0, _DEFAULT_CRON_USD)

    def config(self, **more: Any) -> RunConfig:
        return build_config(find_stage(str(self.stage)).config, self.flags | more)


class Campaign(BaseModel):
    """A checked spec, plus what only the machine that has its files can find out. It is sent to Modal's cron."""

    spec: Spec
    recipe: str
    """A hash of the settings that may not change once the campaign has begun."""
    usd_per_second: dict[str, float]
    """The price of each platform."""
    prices: Json = {}
    """The content of the prices file, merged over Modal's live rates."""
    recipe_parts: list[Any] = []
    """What `recipe` is a hash of."""
    app: str = "staticfire"
    """The deployed app that has the cron."""
    deployment: str = ""
    """An id that differs for each `modal deploy`."""
    cron_usd_per_second: float = 0.0
    """Under Modal's cron: what its ticks are expected to cost, spread over time."""

    @classmethod
    def load(cls, path: Path) -> "Campaign":
        if not path.is_file():
            raise InputError(f"There is no {path}. Copy campaign.example.toml to it, or name another with --file.")
        try:
            values = tomllib.loads("".join(DataFile(path).blocks()))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}.") from error
        spec = parse_table(Spec, values, path)
        try:
            return cls._of(spec, path.absolute().parent)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error

    def with_spec(self, **changes: Any) -> "Campaign":
        return self.model_copy(update={"spec": self.spec.model_copy(update=changes)})

    @classmethod
    def _of(cls, written: Spec, folder: Path) -> "Campaign":
        """Builds the campaign. Paths are taken relative to the file's folder, because cron starts anywhere."""
        in_folder = written.store and not re.match("hf:|modal:", written.store)
        located = {
            "flags": _located(written.flags, folder),
            "store": _path(str(written.store), folder) if in_folder else written.store,
            "prices": written.prices and _path(written.prices, folder),
            "recurring": [_checked(job, folder) for job in written.recurring],
        }
        spec = written.model_copy(update=located)
        if any(each.gpu for each in spec.platforms):
            use_live_rates()
        prices = Prices.load(spec.prices)
        own = read_settings(Path(spec.prices), "prices") if spec.prices else {}
        rates = {each.name: prices.usd_per_second(each.gpu) if each.gpu else 0.0 for each in spec.platforms}
        own = {name: usd for name, usd in (LIVE_RATES | own).items() if name != "date"}
        parts = _recipe(spec, written.flags) if spec.stage else []
        return cls(
            spec=spec, recipe=json_sha256(parts) if parts else "", usd_per_second=rates, prices=own, recipe_parts=parts
        )

    def recipe_with(self, tokens: int) -> str:
        """Returns what `recipe` would be with another token target."""
        return json_sha256([*self.recipe_parts[:2], tokens, *self.recipe_parts[3:]])


def _recipe(spec: Spec, written: Json) -> list[Any]:
    """Returns the settings that `recipe` hashes. Paths count as written, so the file may move to another machine."""
    _require_stage(str(spec.stage), [name for name, stage in all_stages().items() if stage.trains])
    given = {key: value for key, value in spec.config().given().items() if key not in _PER_JOB}
    if taken := [key for key in given if key in (*TARGETS, *RunFlags.model_fields)]:
        raise InputError(f"[flags] has {taken[0]}, which the campaign sets itself. Remove it.")
    if ".py:" in spec.config().given(MetricFlags).get("metric", ""):
        raise InputError("A metric's file does not travel with a campaign's jobs. Use a built-in one, or `evaluate`.")
    paths = {key: value for key, value in _spelt(written).items() if key in (*PATH_FLAGS, "reward", "mix")}
    given.pop("mix", None)
    return [spec.stage, given | paths, spec.tokens, spec.parent_tokens]


def _require_stage(name: str, known: list[str]) -> None:
    if name not in known:
        raise InputError(
            f"the stage {name!r} cannot serve here.{did_you_mean(name, known)} Choose from {', '.join(known)}."
        )


def _checked(job: Recurring, folder: Path) -> Recurring:
    _require_stage(job.stage, [name for name, stage in all_stages().items() if stage.recurs])
    given = build_config(find_stage(job.stage).config, _located(job.flags, folder)).given()
    if not given.keys() & {"data", "mix", "prompts", "queries", "documents"}:
        raise InputError(f"the recurring job {job.name} has no data, documents, prompts or queries that could change.")
    if taken := given.keys() & {"dry_run", "fresh", "nodes"}:
        raise InputError(f"the recurring job {job.name} cannot have {min(taken)}.")
    if job.on == "modal" and find_stage(job.stage).requires.gpu and "max_usd" not in given:
        raise InputError(f"the recurring job {job.name} needs a max_usd among its flags, for each time that it runs.")
    if isinstance(job.promote, bool):
        return job.model_copy(update={"flags": given})
    if not (find_stage(job.stage).trains and "run" in given) or job.promote.keys() & {"run", "model", "against"}:
        raise InputError(f"the promote of {job.name} compares two models of the run in its flags, and names no other.")
    scoring = build_config(find_stage("evaluate").config, _located(job.promote, folder) | {"run": given["run"]})
    scoring.check_inputs()
    return job.model_copy(update={"flags": given, "promote": scoring.given()})


def _located(flags: Json, folder: Path) -> Json:
    def located(flag: str, value: str) -> str:
        is_data = flag.endswith("data") or flag == "mix"
        found = os.path.lexists(path := _path(value, folder)) or (is_data and any(glob.iglob(path, recursive=True)))  # noqa: PTH207
        return path if found else value

    return map_paths(_spelt(flags), located)


def _spelt(flags: Json) -> Json:
    return {key.replace("-", "_"): value for key, value in flags.items()}


def _path(text: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown ~name
