"""A small task for train_grpo: name the largest of three numbers. Its rewards have TRL's signature.

python examples/largest.py      # writes largest/train.jsonl, validation.jsonl and test.jsonl
staticfire train_grpo --data largest --reward "examples/largest.py:correct examples/largest.py:brief=0.5"
"""

import json
import random
import re
from pathlib import Path


def correct(completions: list[str], largest: list[int], **kwargs: object) -> list[float]:
    """The last number of an answer counts."""
    return [float(re.findall(r"\d+", text)[-1:] == [str(n)]) for text, n in zip(completions, largest, strict=True)]


def brief(completion_ids: list[list[int]], **kwargs: object) -> list[float]:
    return [-len(ids) / 32 for ids in completion_ids]


def write_rows(folder: Path) -> None:
    """No set of numbers is in two splits."""
    generator, seen = random.Random(0), set[frozenset[int]]()
    folder.mkdir(exist_ok=True)
    for split, count in (("train", 2000), ("validation", 100), ("test", 300)):
        rows: list[str] = []
        while len(rows) < count:
            a, b, c = numbers = generator.sample(range(10, 100), 3)
            if frozenset(numbers) not in seen:
                seen.add(frozenset(numbers))
                prompt = f"Which is the largest: {a}, {b} or {c}? Answer briefly."
                rows.append(json.dumps({"prompt": prompt, "largest": max(numbers)}) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    write_rows(Path("largest"))
