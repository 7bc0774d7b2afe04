"""train_diffusion's recipe: against the first release's, part by part, and its defaults against their neighbours.

Other flags go to train_diffusion, as in: headline --data train.jsonl --text-field question+answer
Losses are held-out nats a token. Times are this process's CPU seconds, so give it one thread.
"""

import argparse
import contextlib
import io
import json
import operator
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import local_runner
from staticfire.config.flags import flag
from staticfire.config.storage import Json, read_json
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import rows_of
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.hybrid.model import HybridModel
from staticfire.models.hybrid.shape import LADDER

CAUSAL = {"ar_fraction": 1}
FIT_TOKENS = {32: 1_024_000, 64: 512_000, 96: 384_000}
"""By width."""
ABLATIONS: dict[str, Json] = {
    "the recipe": {},
    "no QK-norm": {"qk_norm": False},
    "a tied head": {"tie_head": True},
    "one rate": {"embedding_lr_scale": 1, "head_lr_scale": 1},
    "linear decay": {"decay": "linear", "warmup": 0.05},
    "RoPE base 10,000": {"rope_theta": 10_000},
}


class Run(NamedTuple):
    causal: float
    diffusion: float | None
    seconds: float
    record: Json


Train = Callable[..., Run]


def trainer(common: list[str], home: Path) -> Train:
    def train(**flags: Any) -> Run:
        words = ["train_diffusion", *common, "--precision", "fp32", "--fresh", "--json"]
        for name, value in flags.items():
            words += [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
        out = io.StringIO()
        err = io.StringIO()
        started = time.process_time()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            if local_runner.main(words):
                sys.exit(err.getvalue())
        seconds = time.process_time() - started
        result = json.loads(out.getvalue())
        metrics = result["metrics"]
        record = read_json(home / "runs" / result["run"] / "config.json", sys.maxsize)
        return Run(metrics["ar_val_loss"], metrics.get("diffusion_val_loss"), seconds, record)

    return train


def rung(width: int) -> Json:
    size = next(size for size in LADDER if size.d_model == width)._asdict()
    return {name: value for name, value in size.items() if name != "batch"} | {"eval_tokens": 32_768}


def line(title: str, runs: list[Run]) -> str:
    def mean(values: list[Any], digits: int) -> str:
        each = f" ({', '.join(f'{value:.{digits}f}' for value in values)})" if len(values) > 1 else ""
        return f"{statistics.mean(values):.{digits}f}{each}"

    bound = f", diffusion bound {mean([run.diffusion for run in runs], 3)}" if runs[0].diffusion else ""
    causal = mean([run.causal for run in runs], 3)
    seconds = mean([run.seconds for run in runs], 0)
    return f"{title}: causal {causal}{bound}, {seconds} s"


def headline(train: Train, arguments: argparse.Namespace) -> Iterator[str]:
    """The contenders take turns, because a machine's speed drifts."""
    contenders = {"version 1, causal": CAUSAL | {"recipe_version": 1}, "causal": CAUSAL, "hybrid": {}}
    runs: dict[str, list[Run]] = {title: [] for title in contenders}
    for seed in range(arguments.seeds):
        for title, flags in contenders.items():
            runs[title].append(train(size="tiny", tokens=1_024_000, seed=seed, **flags))
    return (line(*each) for each in runs.items())


def ablations(train: Train, arguments: argparse.Namespace) -> Iterator[str]:
    for width in arguments.widths or [64]:
        for title, flags in (ABLATIONS | {"version 1": {"recipe_version": 1}}).items():
            flags = CAUSAL | rung(width) | {"tokens": arguments.tokens or 256_000} | flags
            yield line(f"width {width}, {title}", [train(seed=seed, **flags) for seed in range(arguments.seeds)])


def rates(train: Train, arguments: argparse.Namespace) -> Iterator[str]:
    """Half and twice the default rate, and the default batch. Another batch has its own default rate."""
    for width in arguments.widths or FIT_TOKENS:
        flags = CAUSAL | rung(width) | {"tokens": arguments.tokens or FIT_TOKENS.get(width, 512_000)}
        default = train(**flags)
        lr, batch = (default.record["config"][name] for name in ("lr", "batch"))
        yield line(f"width {width}, {flags['tokens']:,} tokens, lr {lr:g}, batch {batch}", [default])
        for name, value in [("lr", lr / 2), ("lr", lr * 2), ("batch", max(batch // 2, 1)), ("batch", batch * 2)]:
            yield line(f"  {name} {value:g}", [train(**flags | {name: value})])


def sizes(train: Train, arguments: argparse.Namespace) -> Iterator[str]:
    """Each width for the arithmetic that --tokens take at width 64."""

    def flops(width: int) -> float:
        return train(**CAUSAL | rung(width) | {"steps": 1, "eval_tokens": 128}).record["flops_per_token"]

    budget = (arguments.tokens or 1_024_000) * flops(64)
    for width in arguments.widths or [32, 48, 64, 96]:
        run = train(**CAUSAL | rung(width), tokens=(tokens := round(budget / flops(width))))
        yield line(f"width {width}, {tokens:,} tokens, {tokens / run.record['parameters']:.1f} a parameter", [run])


def suffix_use(model_folder: Path, data_folder: Path, rows: int = 64) -> Iterator[str]:
    """How many tokens of a gap in held-out text greedy decoding restores, without and with the 16 that follow."""
    model = HybridModel.load(model_folder)
    texts = rows_of(Corpus.open(data_folder), model.seq_len).held_out(rows * model.seq_len).inputs_BT.tolist()
    for gap in (1, 2, 4):
        flags = DecodingFlags(mode="diffusion", temperature=0, max_new_tokens=gap)
        shares = []
        for after in (0, 16):
            right = 0
            for ids in texts:
                filled = model.continuation(ids[:48], flags, ids[48 + gap :][:after], may_end=False)[0]
                right += sum(map(operator.eq, filled, ids[48:]))
            shares.append(right / gap / len(texts))
        yield f"a gap of {gap}: {shares[0]:.0%} without the suffix, {shares[1]:.0%} with it"


def suffix(train: Train, arguments: argparse.Namespace) -> Iterator[str]:
    record = train(run="suffix", size="tiny", tokens=arguments.tokens or 1_024_000).record
    workspace = Workspace()
    return suffix_use(workspace.runs / "suffix" / "model", workspace.data / record["data_name"])


def main() -> None:
    parts = {part.__name__: part for part in (headline, ablations, rates, sizes, suffix)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=3, help="Of headline and ablations.")
    parser.add_argument("--widths", type=int, nargs="+", choices=[size.d_model for size in LADDER])
    parser.add_argument("--tokens", type=int)
    arguments, common = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["STATICFIRE_HOME"] = home
        train = trainer(common, Path(home))
        train(steps=1, eval_tokens=128)  # imports and tokenises, which no contender should pay for
        for text in parts[arguments.part](train, arguments):
            print(text, flush=True)


if __name__ == "__main__":
    main()
