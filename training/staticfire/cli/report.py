"""The `report` command writes one self-contained HTML page about one run or several, with charts in plain SVG."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

from staticfire.cli.listing import History
from staticfire.cloud.stage import read_evaluation
from staticfire.config.console import duration, printable
from staticfire.data.corpus.rows import evenly_spaced
from staticfire.evaluation.kinds import Evaluation
from staticfire.pipelines.results import PipelineResult
from staticfire.sweeps.results import SweepResult

Point = tuple[float, float]

_WIDTH = 560
_HEIGHT = 290
_LEFT = 58
_RIGHT = 544
_TOP = 40
_BOTTOM = 246
_MOST_POINTS = 400


@dataclass(frozen=True)
class Line:
    label: str
    color: str
    points: Sequence[Point]
    dashed: bool = False


@dataclass(frozen=True)
class Mark:
    label: str
    color: str
    x: float


def chart(title: str, x_label: str, lines: Sequence[Line], marks: Sequence[Mark] = (), from_zero: bool = False) -> str:
    lines = [line for line in lines if line.points]
    height = _HEIGHT + 18 * len(lines)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        f'aria-label="{escape(title)}" font-family="system-ui, sans-serif" font-size="12" fill="#333">',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="{_LEFT}" y="22" font-size="14" font-weight="600">{escape(title)}</text>',
    ]
    if not lines:
        return "".join([*parts, f'<text x="{_LEFT}" y="140" fill="#666">Nothing recorded.</text></svg>'])

    thinned = [_thin(line.points) for line in lines]
    xs, ys = zip(*(point for points in thinned for point in points), strict=True)
    x_ticks = _ticks(0, max(xs))
    y_ticks = _ticks(0 if from_zero else min(ys), max(ys))
    to_x = _scale(x_ticks, _LEFT, _RIGHT)
    to_y = _scale(y_ticks, _BOTTOM, _TOP)
    for tick in y_ticks:
        parts.append(f'<path d="M{_LEFT} {to_y(tick)}H{_RIGHT}" stroke="#e6e6e6"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{to_y(tick) + 4}" text-anchor="end">{_number(tick)}</text>')
    parts += [f'<text x="{to_x(x)}" y="{_BOTTOM + 17}" text-anchor="middle">{_number(x)}</text>' for x in x_ticks]
    parts.append(f'<text x="{_RIGHT}" y="{_BOTTOM + 35}" text-anchor="end" fill="#666">{escape(x_label)}</text>')
    for mark in marks:
        x = to_x(min(mark.x, x_ticks[-1]))  # a pause can come after the last logged step
        parts.append(
            f'<path d="M{x} {_TOP}V{_BOTTOM}" stroke="{mark.color}" stroke-dasharray="2 3" '
            f'stroke-width="1.5" opacity=".7"><title>{escape(mark.label)}</title></path>'
        )
    for index, (line, points) in enumerate(zip(lines, thinned, strict=True)):
        stroke = f'fill="none" stroke="{line.color}" stroke-width="2"' + (
            ' stroke-dasharray="6 4"' if line.dashed else ""
        )
        parts.append(f'<polyline points="{" ".join(f"{to_x(x)},{to_y(y)}" for x, y in points)}" {stroke}/>')
        for x, y in points if len(points) <= 20 else []:
            fill = "#fff" if line.dashed else line.color
            parts.append(
                f'<circle cx="{to_x(x)}" cy="{to_y(y)}" r="3" fill="{fill}" stroke="{line.color}">'
                f"<title>{_number(y)} at {_number(x)}</title></circle>"
            )
        y = _HEIGHT - 4 + 18 * index
        parts.append(f'<path d="M{_LEFT} {y - 4}h26" {stroke}/>')
        parts.append(f'<text x="{_LEFT + 34}" y="{y}">{escape(line.label)}: {_number(line.points[-1][1])}</text>')
    return "".join([*parts, "</svg>"])


def _thin(points: Sequence[Point]) -> list[Point]:
    """Averages neighbouring points, so that a long run's page stays small."""
    size = -(-len(points) // _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], statistics.fmean(y for _, y in group)) for group in groups]


def _ticks(low: float, high: float) -> list[float]:
    span = high - low or abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 6)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _scale(ticks: list[float], start: int, end: int) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)


def _number(value: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"


# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MOMENTS = 8
"""The page shows the samples of at most this many evaluations of a run."""
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; }
body { max-width: 1160px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem } h2 { font-size: 1.2rem; margin-top: 2.2rem } h3 { font-size: .95rem; margin: 0 0 .3rem }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)) }
.grid { gap: 1.2rem; align-items: start }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid #e6e6e6 }
.wide { grid-column: 1 / -1 } .wide td { white-space: pre-wrap; overflow-wrap: anywhere; vertical-align: top }
tr.differs { background: #fff4d6 } p { color: #555 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f6f6f6; padding: .8rem; margin: 0 }
"""


def report_page(runs: Sequence[History], wholes: Sequence[History] = ()) -> str:
    """Returns the report as HTML. `wholes` are sweeps and pipelines, and `runs` must include their parts."""
    parts = {name for whole in wholes for name in whole.record.members}
    title = escape(", ".join(run.name for run in (*wholes, *runs) if run.name not in parts))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title><style>{_STYLE}</style></head><body>
<h1>{title}</h1>
{"".join(map(_steps, wholes))}{_overview(runs)}{"".join(map(_trials, wholes))}
<h2>Curves</h2>
<p>A dotted vertical line marks where an attempt ended early. Diffusion figures are upper bounds.</p>
<div class="grid">{"".join(charts(runs))}</div>
<h2>Evaluations</h2>
{_evaluations(runs)}
<h2>Attempts and interruptions</h2>
{_attempts(runs)}
<p>Dollars are the ledger's estimates. Rehearsed dollars were not spent.</p>
<h2>Samples</h2>
{_samples(runs)}
<h2>Config</h2>
{_configs(runs)}
</body></html>
"""


def charts(runs: Sequence[History]) -> list[str]:
    colored = list(zip(runs, itertools.cycle(_COLORS)))
    marks = [
        Mark(f"{run.name}: {attempt.outcome}", color, attempt.to_step * run.record.tokens_per_step)
        for run, color in colored
        for attempt in run.ledger.attempts
        if attempt.outcome not in ("running", "finished")
    ]

    declared: dict[str, list[Line]] = {}
    for run, color in colored:
        for metric in run.metrics:
            siblings = [other for other in run.metrics if other.heading == metric.heading]
            label = ", ".join(filter(None, [run.name, metric.variant]))
            line = Line(label, color, _series(run, metric.name), dashed=metric != siblings[0])
            declared.setdefault(metric.heading + (f" ({metric.unit})" if metric.unit else ""), []).append(line)
    units = " or ".join(dict.fromkeys(f"{run.record.unit}s" for run in runs))

    def one(name: str) -> list[Line]:
        return [Line(run.name, color, _series(run, name)) for run, color in colored]

    spend = [
        Line(run.name + ("" if run.ledger.usd() else " (rehearsed)"), color, _series(run, "usd"))
        for run, color in colored
        if run.latest("usd")
    ]
    others = {"Learning rate": one("lr"), f"Speed ({units} a second)": one("tokens_per_second"), "Spend (USD)": spend}
    return [
        chart(title, units, lines, marks, from_zero=title in others)
        for title, lines in (declared | others).items()
        if any(line.points for line in lines)
    ]


def _series(run: History, name: str) -> list[Point]:
    return [(row["step"] * run.record.tokens_per_step, row[name]) for row in run.rows if name in row]


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], differing: Sequence[bool] = ()) -> str:
    def cells(tag: str, values: Sequence[object]) -> str:
        return "".join(f"<{tag}>{escape(printable('-' if v is None else str(v)))}</{tag}>" for v in values)

    openings = ['<tr class="differs">' if differs else "<tr>" for differs in differing or [False] * len(rows)]
    body = "".join(f"{opening}{cells('td', row)}</tr>" for opening, row in zip(openings, rows, strict=True))
    return f'<div class="scroll"><table><tr>{cells("th", header)}</tr>{body}</table></div>'


def _overview(runs: Sequence[History]) -> str:
    rows = []
    shown = {metric.label: metric.name for run in runs for metric in run.metrics if metric.held_out}
    for run in runs:
        facts = run.overview()
        figures = map(run.latest, shown.values())
        rehearsed = f" (+{facts['rehearsed_usd']:.4f} rehearsed)" if facts["rehearsed_usd"] else ""
        rows.append(
            [
                *(run.name, run.where, run.status, f"{facts['step']:,} of {facts['steps'] or 0:,}"),
                f"{run.record.parameters:,}",
                *(None if figure is None else f"{figure:.3f}" for figure in figures),
                *(
                    (duration(run.ledger.seconds()), f"{facts['usd']:.2f}{rehearsed}")
                    if run.costs_known
                    else (None, None)
                ),
            ]
        )
    header = ["Run", "Where", "Status", "Step", "Parameters", *shown, "Time", "USD"]
    errors = [f"{run.name}: {run.result['error']}" for run in runs if run.result and "error" in run.result]
    errors += [f"{run.name}: a ledger is damaged, so its costs are unknown." for run in runs if not run.costs_known]
    return _table(header, rows) + "".join(f"<p>{escape(error)}</p>" for error in errors)


def _steps(whole: History) -> str:
    """Returns a pipeline's steps and dollars, and the scores of those steps that no run of it has stored."""
    if not (pipeline := whole.pipeline):
        return ""
    result = PipelineResult.model_validate(pipeline.result()).but(status=whole.status)
    notes = [*result.notes(), *filter(None, [result.error])]
    own = {step.run for step in pipeline.steps if step.run}
    scored = [step for step in result.steps if step.stage == "evaluate" and step.figure and step.run not in own]
    scores = "".join(_evaluation(step.name, read_evaluation(step.result or {})) for step in scored)
    heading = f"<h2>Steps of {escape(whole.name)}</h2>"
    return (
        heading
        + _table(*result.table())
        + "".join(f"<p>{escape(printable(note))}</p>" for note in notes)
        + scores
        + "<h2>Runs</h2>"
    )


def _trials(sweep: History) -> str:
    if not (sweep.result and sweep.result.get("trials")):
        return ""
    return f"<h2>Trials of {escape(sweep.name)}</h2>{_table(*SweepResult.model_validate(sweep.result).table())}"


def _evaluation(name: str, result: Evaluation) -> str:
    tables = "<br>".join(_table(header, rows) for header, rows in result.tables())
    notes = escape(" ".join(result.all_notes()))
    blocks = [f"<div><h3>{escape(name)}, on {escape(result.data)}</h3>{tables}<p>{notes}</p></div>"]
    blocks += [f'<div class="wide">{_table(*each)}</div>' for each in result.details()]
    curves = zip(result.curves().items(), _COLORS, strict=False)
    if lines := [Line(mode, color, points, mode == "diffusion") for (mode, points), color in curves]:
        blocks.append(chart("Quality against speed (bits per byte)", "tokens a forward pass", lines))
    return "".join(blocks)


def _evaluations(runs: Sequence[History]) -> str:
    blocks = [
        _evaluation(run.name, read_evaluation(stored, run.stage.model_kind if run.stage else None))
        for run in runs
        for stored in run.evaluations
    ]
    return (
        f'<div class="grid">{"".join(blocks)}</div>'
        if blocks
        else "<p>`evaluate --run NAME` adds its figures here.</p>"
    )


def _attempts(runs: Sequence[History]) -> str:
    rows = [
        [
            *(run.name, _utc(attempt.started), attempt.gpu),
            *(f"{attempt.from_step:,} to {attempt.to_step:,}", duration(attempt.seconds), attempt.outcome),
            f"{attempt.usd:.4f}" + (" rehearsed" if attempt.rehearsed else ""),
        ]
        for run in runs
        for attempt in run.ledger.attempts
    ]
    rows += [
        [run.name, _utc(each.started), None, None, duration(each.seconds), each.purpose, f"{each.usd:.4f}"]
        for run in runs
        for each in (*run.ledger.charges, *run.uses.charges)
    ]
    return _table(["Run", "Started (UTC)", "GPU", "Steps", "Time", "Outcome", "USD"], rows)


def _utc(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(unix_time))


def _samples(runs: Sequence[History]) -> str:
    blocks = []
    for run in runs:
        titles = run.stage.sample_titles if run.stage else {}
        logged = [row for row in run.rows if "samples" in row]
        texts = {f"step {logged[at]['step']:,}": logged[at]["samples"] for at in evenly_spaced(len(logged), _MOMENTS)}
        texts |= {titles.get(mode, mode): text for mode, text in (run.result or {}).get("samples", {}).items()}
        blocks += [
            f"<div><h3>{escape(f'{run.name}: {title}')}</h3><pre>{escape(printable(text))}</pre></div>"
            for title, text in texts.items()
        ]
    return f'<div class="grid">{"".join(blocks)}</div>' if blocks else "<p>A run has samples once it has finished.</p>"


def _configs(runs: Sequence[History]) -> str:
    configs = [
        {role: model["source"] for role, model in record.models.items()}
        | record.source
        | record.config
        | record.execution
        | record.versions
        for record in (run.record for run in runs)
    ]
    names = dict.fromkeys(name for config in configs for name, value in config.items() if value is not None)
    rows = [[name, *(config.get(name) for config in configs)] for name in names]
    return _table(["", *(run.name for run in runs)], rows, [len(set(map(str, row[1:]))) > 1 for row in rows])
