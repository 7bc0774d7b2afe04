"""A campaign's stored state. It is replaced whole, and only by a supervisor that has read its latest revision."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from staticfire.config.storage import DamagedError, Json, parse_json

STATE_VERSION = 1
_RECOVERY = (
    "No training is lost: the store's checkpoints/ and inputs/ are untouched. Put back an earlier state, from a backup "
    "or the Hub repo's history; on a Modal volume, remove this revision's folder. Or go on as an ordinary run: copy "
    "the newest folder of checkpoints/ to runs/NAME in the workspace, and the folders of inputs/ into its data/, and "
    "give the stage --run NAME."
)


class _Value(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Job(_Value):
    """One session on one platform. While it is `running`, it holds the lease."""

    id: str
    platform: str
    host: str | None = None
    """The machine of a local job."""
    started: float
    deadline: float
    from_step: int
    to_step: int
    usd: float
    seconds: float
    """Like `usd`, this is all that the job may use until it is settled, and then what it did use."""
    heartbeat: float
    """The time of the last sign of life: at first from the job's launcher, and then from the job."""
    beat: str = ""
    """The last heartbeat value that the job showed."""
    unreachable_since: float | None = None
    synced: float
    bad_copies: int = 0
    outcome: Literal["running", "ended", "lost"] = "running"
    settled: bool = False
    cleared: bool = False
    """Whether the job's files are gone from the platform."""
    note: str = ""


class Saved(_Value):
    """A checkpoint in the store that has been read back from there and verified."""

    name: str
    step: int
    finished: bool = False
    """Whether it includes the finished model."""
    damage: str = ""
    """What was wrong with its last download. `bad_copies` counts how many times in a row that happened."""
    bad_copies: int = 0

    @property
    def rank(self) -> tuple[int, bool]:
        return self.step, self.finished


class Quota(_Value):
    """The accelerator time that an account has left, as its platform reports it."""

    seconds_left: float
    seconds_a_week: float
    resets: float

    def left_at(self, now: float) -> float:
        return self.seconds_left if now < self.resets else self.seconds_a_week


class Standing(_Value):
    failures: int = 0
    """The platform's failures in a row, without progress between them."""
    refusals: int = 0
    """How many of those failures had an error that waiting will not mend."""
    retry_at: float = 0
    error: str = ""
    quota: Quota | None = None


class State(_Value):
    format_version: int = STATE_VERSION
    revision: int = 1
    id: str
    recipe: str
    record: Json
    """The run's config.json, with its one schedule. Empty until its data is prepared."""
    steps: int
    tokens_per_step: int
    parent_tokens: int = 0
    save_seconds: float
    paused: bool = False
    failure: str = ""
    preparing: bool = False
    """Whether large data is being tokenised, for the campaign's start or for a raised target."""
    preparations: int = 0
    """The number of data preparations that have ended."""
    jobs: tuple[Job, ...] = ()
    checkpoints: tuple[Saved, ...] = ()
    """The checkpoints in the store, oldest first."""
    standings: dict[str, Standing] = {}
    told: tuple[str, ...] = ()
    """The events that the webhook has received."""
    cron_usd: dict[int, float] = {}
    """What Modal's cron and the preparing of data have cost, by the Unix time at which each week began."""

    @classmethod
    def parse(cls, content: bytes, where: str) -> "State":
        try:
            return cls.model_validate(parse_json(content, where, STATE_VERSION))
        except ValidationError as error:
            raise DamagedError(f"{where} is damaged: fields are missing or wrong. {_RECOVERY}") from error
        except DamagedError as error:
            raise DamagedError(f"{str(error).rstrip('.')}. {_RECOVERY}") from error

    @property
    def leased(self) -> Job | None:
        return self.jobs[-1] if self.jobs and self.jobs[-1].outcome == "running" else None

    @property
    def wants_job(self) -> bool:
        return bool(self.record) and not (self.leased or self.finished or self.paused or self.failure or self.preparing)

    @property
    def rank(self) -> tuple[int, bool]:
        return self.checkpoints[-1].rank if self.checkpoints else (0, False)

    @property
    def step(self) -> int:
        return self.rank[0]

    @property
    def finished(self) -> bool:
        return self.rank[1]

    @property
    def tokens(self) -> int:
        return self.parent_tokens + self.step * self.tokens_per_step

    def outlived(self, name: str, step: int) -> bool:
        """Returns whether a checkpoint folder can go. One as new as a kept one may be another supervisor's upload."""
        kept = any(saved.name == name for saved in self.checkpoints)
        return not kept and (self.finished or step < self.checkpoints[0].step)

    def usd(self, since: float = 0) -> float:
        cron = sum(usd for week, usd in self.cron_usd.items() if week >= since)
        return cron + sum(job.usd for job in self.jobs if job.started >= since)

    def job(self, job_id: str) -> Job:
        return next(job for job in reversed(self.jobs) if job.id == job_id)

    def with_job(self, job_id: str, **changes: Any) -> "State":
        return self.but(jobs=tuple(job.but(**changes) if job.id == job_id else job for job in self.jobs))

    def standing(self, platform: str) -> Standing:
        return self.standings.get(platform) or Standing()

    def with_standing(self, platform: str, **changes: Any) -> "State":
        return self.but(standings=self.standings | {platform: self.standing(platform).but(**changes)})
