"""A drafter in an export, with the decoder that transformers loads as `custom_generate`."""

import re
import shutil
from pathlib import Path

from staticfire.features.drafting import custom_generate
from staticfire.models.decoding import pace, packing
from staticfire.models.drafter import network as drafter

_FILES = {"generate": custom_generate, "drafter": drafter, "pace": pace, "packing": packing}


def write_decoder(weights: Path, export: Path) -> None:
    """The code is Staticfire's own, with its imports made relative, so it runs where Staticfire is not installed."""
    shutil.copyfile(weights, export / weights.name)
    (folder := export / "custom_generate").mkdir()
    for name, module in _FILES.items():
        source = Path(str(module.__file__)).read_text(encoding="utf-8")
        relative = re.sub(r"^from training\.(?:\w+\.)*(\w+) import", r"from .\1 import", source, flags=re.MULTILINE)
        (folder / f"{name}.py").write_text(relative, encoding="utf-8")
