"""Writes a model's settings under the names that transformers 4 and Ollama read, beside those of transformers 5."""

import json
from pathlib import Path

from staticfire.config.storage import Json, write_json


def write_for_older_readers(folder: Path) -> None:
    """Adds the older names. Older readers ignore `rope_parameters`, and would silently use a theta of 10,000."""
    if (path := folder / "config.json").is_file():
        path.write_text(json.dumps(_older_config(json.loads(path.read_bytes())), indent=2) + "\n", encoding="utf-8")
    if (path := folder / "tokenizer_config.json").is_file():
        stored = json.loads(path.read_bytes())
        if (settings := _older_tokenizer(stored)) != stored:
            write_json(path, settings)


def _older_config(config: Json) -> Json:
    older = {"torch_dtype": config["dtype"]} if "dtype" in config else {}
    if isinstance(config.get("text_config"), dict):
        older["text_config"] = _older_config(config["text_config"])
    rope = config.get("rope_parameters") or {}
    if "sliding_attention" in rope:  # Gemma 3 has a theta for each kind of layer
        older["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    rope = dict(rope.get("full_attention") or rope)
    older |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = rope
    return config | older


def _older_tokenizer(settings: Json) -> Json:
    settings = dict(settings)
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):  # which transformers 4 takes for a mapping
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings
