"""The errors that a runner shows as one message, without a traceback."""

from staticfire.config.secrets import masked


class StaticfireError(Exception):
    """An expected failure. Its message names the cause and, where there is one, the fix."""

    exit_status = 1

    def as_result(self) -> dict[str, object]:
        return {"status": "failed", "error": masked(str(self)), "exit_status": self.exit_status}


class InputError(StaticfireError):
    """The flags, the data or the request are wrong. Trying again cannot help."""

    exit_status = 2


class TooLongError(InputError):
    """A prompt does not fit the model's context."""


class RewardError(InputError):
    """A reward or a metric has failed on a row. The weights are those of the last finished step."""


class RunError(StaticfireError):
    """The job failed, and would fail in the same way if it were tried again now."""


class DivergedError(RunError):
    """The recipe itself fails, on any machine."""

    def as_result(self) -> dict[str, object]:
        return super().as_result() | {"reason": "diverged"}


class UnreachableError(StaticfireError):
    """A service did not answer. Trying again later may help."""
