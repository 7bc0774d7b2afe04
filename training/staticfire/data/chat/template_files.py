"""What `--chat-template` names."""

import json
from pathlib import Path

from staticfire.config.errors import InputError
from staticfire.config.hub import download_snapshot, parse_reference
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.folders import existing_path

_FILES = ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"]


def find_template(value: str) -> Path:
    """The file itself, or that of the model which a folder or hf:OWNER/NAME holds."""
    if value.startswith("hf:"):
        repo, revision = parse_reference(value)
        path = download_snapshot(f"download the chat template of {repo}", repo, revision, allow_patterns=_FILES)
    elif (path := existing_path(value)).is_file():
        return path
    if not (found := [path / name for name in _FILES if (path / name).is_file()]):
        raise InputError(f"--chat-template {value} has none of {', '.join(_FILES)}. Give a Jinja file.")
    return found[0]


def read_template(value: str) -> str:
    text = "".join(DataFile(path := find_template(value)).blocks())
    if path.suffix.lower() != ".json":
        return text
    try:
        template = json.loads(text)["chat_template"]
        if isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}["default"]
    except (ValueError, KeyError, TypeError):
        template = None
    if not isinstance(template, str):
        raise InputError(f"--chat-template {value} has no chat_template. Give a Jinja file, or a chat model.")
    return template
