"""A folder that plain transformers loads: an adapter merged, a hybrid's causal mode, or a base and its drafter."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import torch
import transformers

from staticfire.config.errors import RunError
from staticfire.config.storage import Json, write_json
from staticfire.config.workspace import Workspace
from staticfire.features.drafting import custom_generate
from staticfire.models.base import ABOUT_FILE, DRAFTER_WEIGHTS, MODEL_VERSION
from staticfire.models.causal.older_readers import write_for_older_readers
from staticfire.models.decoding import pace, packing
from staticfire.models.drafter import network
from staticfire.models.saved import SavedModel

_FILES = {"generate": custom_generate, "network": network, "pace": pace, "packing": packing}


def write_decoder(weights: Path, export: Path) -> None:
    """Copies the drafter and its decoding code into an export. Imports become relative, so it needs no Staticfire."""
    shutil.copyfile(weights, export / weights.name)
    (folder := export / "custom_generate").mkdir()
    for name, module in _FILES.items():
        source = Path(str(module.__file__)).read_text(encoding="utf-8")
        relative = re.sub(r"^from staticfire\.(?:\w+\.)*(\w+) import", r"from .\1 import", source, flags=re.MULTILINE)
        (folder / f"{name}.py").write_text(relative, encoding="utf-8")


# How a model without a template was shown its conversations.
_PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}"
)
_COMPANION_FILES = ("strategist.json", "trees.safetensors")
_PROBE = "Static fire no. 42: the café's 1,024 naïve engines ran."


def write_standard(found: SavedModel, destination: Path, workspace: Workspace) -> None:
    vocabulary = found.vocabulary
    folder = found.base.folder
    added = found.family.write_standard(found, destination, workspace)
    if found.answers and not vocabulary.chat:
        (destination / "chat_template.jinja").write_text(_PLAIN_TEMPLATE, encoding="utf-8")
        settings = _read(destination / "tokenizer_config.json")
        settings.pop("chat_template", None)
        settings["bos_token"] = vocabulary.tokenizer.id_to_token(vocabulary.special.bos)
        write_json(destination / "tokenizer_config.json", settings)

    generation = _read(path := destination / "generation_config.json")
    ends = generation.get("eos_token_id") or []
    generation["eos_token_id"] = sorted({*([ends] if isinstance(ends, int) else ends), *vocabulary.stop_ids})
    generation.pop("_from_model_config", None)
    write_json(path, generation | added)
    write_for_older_readers(destination)
    examples = found.about.get("examples") or ("conversations" if found.answers else None)
    about = {"examples": examples, "seq_len": found.seq_len, "exported_from": found.base.identity}
    about |= {"begin_tokens": True} if "begin_tokens" in found.about else {}
    about |= {"answers": found.answers} if "answers" in found.about else {}
    write_json(destination / ABOUT_FILE, {"format_version": MODEL_VERSION} | about)
    for name in _COMPANION_FILES:
        if (folder / name).exists():
            shutil.copyfile(folder / name, destination / name)
    if (folder / DRAFTER_WEIGHTS).exists():
        write_decoder(folder / DRAFTER_WEIGHTS, destination)


def verify_standard(found: SavedModel, destination: Path, workspace: Workspace) -> float:
    """Loads the export as a user would. Returns the largest difference from the source's log-probabilities."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(destination)
    ids = found.vocabulary.encode(_PROBE)
    if tokenizer.encode(_PROBE, add_special_tokens=False) != ids:
        raise RunError("The exported tokenizer gives other tokens than the model was trained on. Nothing was written.")
    ids = [found.vocabulary.special.bos, *ids][: found.seq_len]
    merged = dataclasses.replace(found, about=found.about | {"lora": {}})  # into the original weights, not into 4 bits
    expected = merged.load("cpu", workspace).causal_logits(ids, len(ids))
    spoken = expected.isfinite().all(0)
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(destination, use_kernels=False)(
            torch.tensor([ids])
        ).logits[0]
    difference = float((logits[:, spoken].log_softmax(1) - expected[:, spoken].log_softmax(1)).abs().max())
    if not difference < 1e-2:
        raise RunError(f"The exported model's log-probabilities are off by {difference:.3g}. Nothing was written.")
    return difference


def _read(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.exists() else {}
