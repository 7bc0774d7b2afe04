"""SmolLM2-135M adapted to block diffusion, against itself before and against a causal-only fine-tune.

    python -m benchmarks.adaptation --data SELF_INSTRUCT

Every eighth row is held out. The two runs are named, so repeating the command only measures again.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

import numpy as np

import local_runner
from benchmarks.measuring import machine, time_in_turn
from staticfire.config.console import table
from staticfire.config.workspace import Workspace
from staticfire.data.corpus.folder import Corpus
from staticfire.data.corpus.rows import rows_of
from staticfire.engine.hardware import choose_hardware
from staticfire.evaluation.language import held_out_prompts
from staticfire.models.base import Base
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.hybrid.model import HybridModel, hybrid_nats
from staticfire.models.hybrid.task import started_from
from staticfire.models.metrics import figures
from staticfire.runs.folder import RunFolder
from staticfire.train.config import DEFAULT_BASE

RECIPE = f"--base {DEFAULT_BASE} --response-only --lora-rank 16 --steps 188 --batch 4"
RUNS = {"block": "--block-size 3", "causal": "--ar-fraction 1"}


def train(source: Path, workspace: Workspace) -> None:
    lines = [line for path in sorted(source.glob("*.jsonl")) for line in path.read_bytes().splitlines(keepends=True)]
    (folder := workspace.cache / "adaptation").mkdir(parents=True, exist_ok=True)
    for name, held_out in (("train", False), ("held_out", True)):
        chosen = (line for number, line in enumerate(lines, 1) if (number % 8 == 0) == held_out)
        (folder / f"{name}.jsonl").write_bytes(b"".join(chosen))
    data = ["--data", str(folder / "train.jsonl"), "--val-data", str(folder / "held_out.jsonl")]
    for name, objective in RUNS.items():
        flags = f"--run {name} {RECIPE} {objective} --micro-batch 1 --eval-tokens 1000".split()
        if status := local_runner.main(["train_diffusion", *data, *flags]):
            sys.exit(status)


def measure(workspace: Workspace, prompts: int, new_tokens: int) -> None:
    hardware = choose_hardware("auto", "fp32")
    record = RunFolder(workspace.runs / "block").record()
    assert record and record.base
    after, causal = (HybridModel.load(workspace.runs / name / "model", hardware.device) for name in RUNS)
    untrained = started_from(Base.of_record(record.base, workspace.data), after.transformer.shape, None, 0)
    before = dataclasses.replace(after, transformer=untrained.to(hardware.device))
    rows = rows_of(Corpus.open(workspace.data / record.data_name), after.seq_len).held_out(10**9)
    tokens = rows.scored_BT.sum(1)
    models = {"Before": before, "Causal-only fine-tune": causal, "Block diffusion": after}
    print(f"\n{machine(hardware)}\n{tokens.sum():,} response tokens in {len(rows)} held-out rows", flush=True)

    def loss(nats: np.ndarray) -> str:
        return "{loss:.3f} ± {loss_se:.3f}".format(**figures(nats, tokens, tokens))

    nats = {n: hybrid_nats(m.transformer, m.special, rows, 1, draws=int(m is not causal)) for n, m in models.items()}
    cells = [[name, loss(ar), loss(bound) if bound.any() else "-"] for name, (ar, bound) in nats.items()]
    print(*table(["Model", "Causal loss", "Diffusion bound"], cells), sep="\n")
    gap = nats["Block diffusion"][0] - (reference := nats["Causal-only fine-tune"][0])
    print(
        f"Causal loss against the causal-only fine-tune: {loss(gap)}, or {gap.sum() / reference.sum():+.1%}", flush=True
    )

    ways = {
        "After, ar": (after, {"mode": "ar"}),
        "After, speculative": (after, {"mode": "speculative"}),
        "Before, speculative": (before, {"mode": "speculative"}),
    }
    written: dict[str, list[tuple[list[int], int]]] = {name: [] for name in ways}
    seconds = dict.fromkeys(ways, 0.0)
    for prompt in held_out_prompts(rows, prompts):
        calls = {
            name: lambda n=name, m=model, s=settings, p=prompt: written[n].append(
                m.continuation(p, DecodingFlags(temperature=0, max_new_tokens=new_tokens, **s))
            )
            for name, (model, settings) in ways.items()
        }
        for name, timing in time_in_turn(calls, hardware.device, 1).items():
            seconds[name] += timing["median"]
    cells = []
    for name, results in written.items():
        counts, passes = np.array([(len(ids), passes) for ids, passes in results]).T
        per_pass = "{loss:.2f} ± {loss_se:.2f}".format(**figures(counts, passes, passes))
        cells.append([name, f"{counts.sum():,}", per_pass, f"{counts.sum() / seconds[name]:.1f}"])
    print(*table(["Greedy decoding", "Tokens", "Tokens/pass", "Tokens/s"], cells), sep="\n")
    same = sum(a[0] == b[0] for a, b in zip(written["After, ar"], written["After, speculative"], strict=True))
    print(f"Speculation wrote the text of ar for {same} of {len(written['After, ar'])} prompts.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="A folder of JSONL files of instructions.")
    parser.add_argument("--prompts", type=int, default=26)
    parser.add_argument("--new-tokens", type=int, default=48)
    arguments = parser.parse_args()
    workspace = Workspace()
    train(arguments.data, workspace)
    measure(workspace, arguments.prompts, arguments.new_tokens)


if __name__ == "__main__":
    main()
