"""Find the slugs for a query, or for a file of queries, with a router."""

import io
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import ClassVar, Self

from pydantic import model_validator

from staticfire.cloud.stage import register
from staticfire.cloud.workflows import InferenceStage
from staticfire.config.console import emit, say
from staticfire.config.errors import InputError
from staticfire.config.flags import Count, Share, Text
from staticfire.config.results import Record, Result
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.flags import DataFlags, Encoding
from staticfire.data.readers.columns import QUERIES
from staticfire.data.readers.decoding import MAX_ROW_CHARS, row_too_long
from staticfire.data.readers.documents import clean_cell
from staticfire.data.readers.sources import read_prompts
from staticfire.engine.flags import Precision
from staticfire.features.routing.folder import CombiningFlags, Method, WantedPrecision, find_router
from staticfire.features.routing.router import Route, Router, uses_language_model
from staticfire.features.routing.rows import plain_query
from staticfire.train.inference import InferenceFlags

_STANDARD_INPUT = "-"


class Config(CombiningFlags, InferenceFlags):
    """Queries."""

    usual_precision: ClassVar[Precision] = "fp32"

    query: str | None = None
    """The query."""
    queries: Text | None = None
    """Instead, a file with a query on each line or in each row, or - to answer standard input line by line."""
    query_field: Text | None = None
    """The column of that file that holds the query. Without it: query or text."""
    encoding: Encoding | None = None
    """The encoding of that file, if it is neither UTF-8 nor marked by a byte-order mark."""
    top_k: Count = 5
    """How many slugs to return."""
    threshold: Share = 0.0
    """Abstain if the best slug's score, a probability, is below this."""
    wanted_precision: WantedPrecision | None = None
    """Instead, choose the threshold so that this share of the answers should be right, such as 0.95."""
    method: Method = "combined"
    """The parts as training combined them, or one router alone."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.query is None) == (self.queries is None):
            raise ValueError("Give either --query or --queries.")
        if self.query is not None and not plain_query(self.query):
            raise ValueError("--query is blank. Give the text to route.")
        if self.threshold and self.wanted_precision:
            raise ValueError("--wanted-precision chooses the --threshold. Give only one.")
        return self

    def texts(self) -> list[str]:
        if not self.queries:
            return [str(self.query)]
        flags = DataFlags(data=self.queries, text_field=self.query_field, encoding=self.encoding)
        return [text for _, text in read_prompts(flags, QUERIES, "--query-field")]

    def check_inputs(self) -> None:
        if self.queries == _STANDARD_INPUT:
            raise InputError("Standard input does not reach Modal. Give a file, or use `serve`.")
        self.texts()


class Score(Record):
    slug: str
    score: float


class Routed(Record):
    query: str
    slug: str | None
    abstained: bool
    routes: list[Score]

    def line(self) -> str:
        cause = "the best score is below the threshold" if self.routes else "the query is blank"
        return f"{self.query} -> {f'no route: {cause}' if self.abstained else self.slug}"


class RouteResult(Result):
    """With --query, the fields of its one result are repeated at the top."""

    stage: str = "route"
    checkpoint: int | None = None
    threshold: float = 0.0
    results: list[Routed]
    """Results for standard input were printed as they came, and are not kept."""

    def lines(self) -> list[str]:
        return [
            line
            for each in self.results
            for line in (each.line(), *(f"  {route.score:.3f}  {route.slug}" for route in each.routes))
        ]


def check_router(config: Config, workspace: Workspace) -> Json:
    if not (found := config.finished(workspace)).routes:
        raise _no_router(config)
    return config.flags_for(found)


def route(config: Config, workspace: Workspace) -> RouteResult:
    queries = [] if config.queries == _STANDARD_INPUT else config.texts()
    config = config.pinned(workspace)
    if not (folder := find_router(config.model_name(workspace), workspace)):
        raise _no_router(config)
    without_torch = config.device in ("auto", "cpu") and not uses_language_model(folder, config.method)
    with nullcontext(config.device) if without_torch else config.computing() as device:
        router = Router.load(folder, device, workspace, only=config.method)
        router.require_method(config.method)
        threshold = config.threshold
        if config.wanted_precision:
            threshold = router.threshold_for(config.wanted_precision, config.method, config.tfidf_weight)
            say(f"For a precision of {config.wanted_precision:g}, the threshold is {threshold:.3f}.")

        def answer(queries: list[str]) -> list[Route]:
            return router.route(queries, config.top_k, threshold, config.method, config.tfidf_weight)

        results = [each.facts() for each in answer(queries)] if queries else _answer_lines(answer, config.encoding)
    used = config.model_dump(include={"checkpoint"}, exclude_none=True) | {"threshold": threshold}
    return RouteResult.model_validate({"results": results} | used | ({} if config.queries else results[0]))


def _answer_lines(answer: Callable[[list[str]], list[Route]], encoding: str | None) -> list[Json]:
    """Answers each line of standard input, even a blank one, so that a program at the other end never hangs."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=encoding or "utf-8-sig", errors="strict", newline=None)
    try:
        while line := sys.stdin.readline(MAX_ROW_CHARS):
            if len(line) == MAX_ROW_CHARS:
                raise row_too_long("Standard input")
            query = clean_cell(line).strip()
            facts = (answer([query])[0] if plain_query(query) else Route("", None, [])).facts()
            emit(facts, Routed.model_validate(facts).line())
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not valid {error.encoding}. Name its encoding with --encoding.") from None
    return []


def _no_router(config: Config) -> InputError:
    return InputError(f"{config.run or config.model} is no router. Give a train_router run.")


STAGE = register(
    InferenceStage(name="route", about=__doc__, config=Config, run=route, result=RouteResult, prepare=check_router)
)
