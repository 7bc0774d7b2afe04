"""Turns a model that was pre-trained here into a base for fine-tuning. Importing this needs no torch.

A hybrid model becomes the standard model of its causal mode. A model that has only ever continued text gets ChatML's
template and its two tokens.
"""

import dataclasses
from pathlib import Path

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.storage import json_sha256, seal
from staticfire.config.workspace import Workspace
from staticfire.data.cache import cached_folder
from staticfire.data.tokenizer import id_count
from staticfire.models.base import TUNING_PREFIX, Base, find_base, model_config, read_about
from staticfire.models.hybrid.llama_family import config_of, shape_of
from staticfire.models.saved import SavedModel

_CHAT_TOKENS = ["<|im_start|>", "<|im_end|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_RULES = 1
"""This is part of the copy's name. Raise it with any change to what is written."""


def with_standard_config(base: Base) -> Base:
    """Returns as much of `tuning_base` as pricing needs, and writes nothing."""
    if not base.hybrid:
        return base
    if base.config.get("ar_fraction") == 0:
        raise InputError(
            f"{base.label} was trained with --ar-fraction 0, so it has no causal mode. Use train_diffusion."
        )
    return dataclasses.replace(base, config=config_of(shape_of(base)))


def tuning_base(base: Base, workspace: Workspace, for_chat: bool) -> Base:
    """Returns the base itself, or its changed copy in the workspace. That keeps its source and its identity."""
    found = SavedModel(base, about := read_about(base.folder))
    is_ours = base.pretrained and (base.hybrid or bool(about))
    adds_chat = for_chat and is_ours and not (found.answers or base.vocabulary.chat)
    if not (base.hybrid or adds_chat):
        return base
    with_standard_config(base)

    def build(destination: Path, scratch: Path) -> None:
        files = SavedModel.find(base.source, workspace)
        files.family.write_standard(files, scratch if adds_chat else destination, workspace)
        if adds_chat:
            say(f"{base.label} has no chat template, so it gets ChatML's, with {' and '.join(_CHAT_TOKENS)}.")
            _write_with_chat(find_base(str(scratch), workspace), destination)
        seal(destination)

    key = json_sha256([base.identity, adds_chat, _RULES])[:12]
    folder, _ = cached_folder(workspace, f"{TUNING_PREFIX}{base.label}", key, build)
    return dataclasses.replace(base, config=model_config(folder, workspace, base.label), folder=folder)


def _write_with_chat(standard: Base, destination: Path) -> None:
    """Adds the tokens. Their rows start at the mean row, by which a LoRA run knows that it has to train them."""
    import torch

    from staticfire.models.causal.loading import load_model, resize_embeddings, write_tokenizer

    vocabulary = standard.vocabulary
    known = id_count(vocabulary.tokenizer)
    vocabulary.tokenizer.add_special_tokens(_CHAT_TOKENS)
    size = max(vocabulary.size, -(-id_count(vocabulary.tokenizer) // 64) * 64)
    model = load_model(standard.folder)
    resize_embeddings(model, size)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.weight[known : id_count(vocabulary.tokenizer)] = layer.weight[:known].mean(0)
    model.generation_config.eos_token_id = sorted(
        {*vocabulary.stop_ids, vocabulary.tokenizer.token_to_id(_CHAT_TOKENS[1])}
    )
    model.save_pretrained(destination)
    opening = "{{ bos_token }}" if vocabulary.adds_begin else ""
    chat = {"template": opening + _CHAT_TEMPLATE, "tokens": vocabulary.named_tokens}
    write_tokenizer(dataclasses.replace(vocabulary, chat=chat), destination)
