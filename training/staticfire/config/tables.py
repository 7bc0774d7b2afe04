"""These types check the tables of the TOML files that users write: campaigns and pipelines."""

import re
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator

from staticfire.config.errors import InputError
from staticfire.config.flags import did_you_mean
from staticfire.config.storage import Json


def _cron(text: str) -> str:
    from croniter import CroniterError, croniter

    try:
        if not re.fullmatch(r"[\d*/,-]+( +[\d*/,-]+){2}( +[A-Za-z\d*/,-]+){2}", text.strip()):
            raise CroniterError
        croniter(text).get_next()
    except CroniterError:
        raise ValueError('write a cron string of five fields that comes true, such as "*/15 * * * *"') from None
    return text.strip()


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w-]{0,63}", text, re.ASCII):
        raise ValueError("use up to 64 ASCII letters, digits, '_' and '-', and begin with a letter or digit")
    return text


Name = Annotated[str, AfterValidator(_name)]
Cron = Annotated[str, AfterValidator(_cron)]


class TomlTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in (known := [field.alias or name for name, field in cls.model_fields.items()]):
                raise ValueError(f"there is no key {key!r}.{did_you_mean(key, known)}")
        return values


T = TypeVar("T", bound=TomlTable)


def parse_table(kind: type[T], values: Json, place: Path | str) -> T:
    """Returns the checked table. An error names the `place` and the key."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(_explain(place, problem) for problem in error.errors())) from None


def _explain(place: Path | str, problem: Any) -> str:
    where = ".".join(str(part + 1) if isinstance(part, int) else part for part in problem["loc"][:3])
    message = (
        problem["msg"]
        .removeprefix("Value error, ")
        .replace("Input should", "it should", 1)
        .replace("Field required", "it is needed")
    )
    return f"{place}: {where + ': ' if where else ''}{message.rstrip('.')}{'' if message.endswith('?') else '.'}"
