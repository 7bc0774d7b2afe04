"""Builds and loads transformers models, and never runs code from a model's repo."""

import copy
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from staticfire.config.errors import InputError
from staticfire.config.storage import Json
from staticfire.config.workspace import Workspace
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.hardware import is_out_of_memory
from staticfire.engine.placement import Placement, Where
from staticfire.models.base import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Base,
    base_of_adapter,
    model_config,
    quantisation,
    read_about,
    tokenizer_files,
    with_weights,
)
from staticfire.models.four_bit import count_parameters, import_bitsandbytes, pack, require_bitsandbytes, unpack
from staticfire.models.layers import widened
from staticfire.models.lora import Lora, add_lora

transformers.logging.disable_progress_bar()


# Where a multimodal checkpoint keeps its text model, in the layouts of transformers 4 and 5.
_TEXT_MODEL_NAMES = {
    r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "model.",
    r"^language_model\.lm_head": "lm_head",
}


def read_config(base: Base) -> Any:
    """Returns the causal model's config, without quantisation. For a multimodal model it is only the text part."""
    return _causal_config(base.config, base.source)


def _causal_config(stored: Json, source: str) -> Any:
    try:
        config = transformers.AutoConfig.for_model(**_as_arguments(stored))
    except Exception as error:  # its validation raises several kinds
        known = stored["model_type"] in transformers.CONFIG_MAPPING
        cause = f"is not valid: {error}" if known else "names an architecture that transformers does not have."
        raise InputError(f"The config of {source} {cause} Code from a model's repo is never run.") from error
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return config
    text: Any = getattr(config, "text_config", None)
    if type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise InputError(f"{source} is a {config.model_type} model, which is no causal language model.")
    text.tie_word_embeddings = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    return text


def _as_arguments(value: Any) -> Any:
    if isinstance(value, dict) and list(value) == ["__float__"]:
        return float(value["__float__"])
    if isinstance(value, dict):
        return {key: _as_arguments(each) for key, each in value.items() if key != "quantization_config"}
    return list(map(_as_arguments, value)) if isinstance(value, list) else value


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Returns the model's transformer blocks, taken to be the members of its largest `ModuleList`."""
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return list(max(lists, key=count_parameters).children())


def new_model(base: Base, vocabulary: Vocabulary, seed: int) -> Any:
    """Builds a model for the data's vocabulary, with random weights that are drawn on the CPU."""
    config = read_config(base)
    special = vocabulary.special
    text = config.get_text_config()
    text.vocab_size = vocabulary.size
    text.bos_token_id = special.bos
    text.eos_token_id = special.eos
    text.pad_token_id = None
    _without_router_logits(config)
    with torch.random.fork_rng(devices=[]), torch.device("meta") if Placement.current().hollow else nullcontext():
        torch.manual_seed(seed)
        return _with_wide_residual(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def load_model(folder: Path, workspace: Workspace | None = None, device: Where = "cpu", in_4bit: bool = False) -> Any:
    """Loads a model. Each tensor goes from its file straight to its device, and quantised weights are dequantised.

    An adapter is merged into its base. But `in_4bit` quantises the blocks, and keeps a run's adapter beside them.
    """
    placement = Placement.of(device)
    if (folder / ADAPTER_CONFIG).is_file():
        return _load_adapted(folder, workspace or workspace_of(folder), placement, in_4bit)
    stored = model_config(folder, workspace or workspace_of(folder), str(folder))
    by_bitsandbytes = quantisation(stored).get("quant_method") == "bitsandbytes"
    if not (in_4bit or by_bitsandbytes):
        return _with_wide_residual(_from_files(folder, stored, placement))
    # In the files' own type the host only maps them, and the codes are the same whatever the run's precision.
    require_bitsandbytes()
    own = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(
        str(stored.get("dtype") or stored.get("torch_dtype"))
    )
    host = torch.device("meta" if placement.hollow and not by_bitsandbytes else "cpu")
    model = _from_files(folder, stored, Placement(host, own or torch.float32)).requires_grad_(False)
    if stored_in_4bit := quantisation(stored).get("load_in_4bit"):
        model.hf_quantizer.remove_quantization_config(model)
    elif by_bitsandbytes:
        with _quietly():
            model.dequantize(own or torch.float32)
    if in_4bit:
        pack(blocks_of(model), placement.device)
    elif stored_in_4bit:
        pack(blocks_of(model), only_stored=True)
        unpack(model)
    if placement.hollow:
        model.to("meta").tie_weights()
    placement.move(model.requires_grad_(False))
    model.config.dtype = placement.frozen_dtype
    return _with_wide_residual(model.requires_grad_(not in_4bit))


def _load_adapted(folder: Path, workspace: Workspace, placement: Placement, in_4bit: bool) -> Any:
    base = with_weights(base_of_adapter(folder, workspace))
    model = load_model(base.folder, workspace, placement, in_4bit)
    if in_4bit:
        add_lora(model, blocks_of(model), Lora.of_record(read_about(folder)["lora"]), 0)
        stored = load_file(folder / ADAPTER_WEIGHTS)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight.detach().copy_(stored[name_in_peft(name)])
        return model
    import_bitsandbytes()
    from peft import PeftModel

    if (size := replace(base, config=model_config(folder, workspace, str(folder))).vocab_size) != base.vocab_size:
        resize_embeddings(model, size)
    if placement.hollow:
        return model
    try:
        return _saying_what_is_tied(PeftModel.from_pretrained(model, folder, torch_device="cpu").merge_and_unload())
    except (SafetensorError, ValueError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"The adapter in {folder} does not load on {base.source}: {error}") from error


def name_in_peft(name: str) -> str:
    return f"base_model.model.{name.replace('.default.', '.')}"


@torch.no_grad()
def resize_embeddings(model: Any, size: int) -> None:
    """Resizes the embedding and the head. A new row is the mean of the old ones, unless the adapter sets it later."""
    before = len(model.get_input_embeddings().weight)
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(size, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight[before:] = layer.weight[:before].mean(0)


def _from_files(folder: Path, stored: Json, placement: Placement) -> Any:
    config = _causal_config(stored, str(folder))
    found = quantisation(stored)
    inner = config.model_type != transformers.CONFIG_MAPPING[stored["model_type"]].model_type
    dequantises = found and found["quant_method"] != "bitsandbytes"
    # By default transformers fetches kernels from the Hub, which are code too.
    options: Json = {"trust_remote_code": False, "use_safetensors": True, "use_kernels": False}
    options |= {"dtype": placement.frozen_dtype, "device_map": placement.device, "output_loading_info": True}
    if inner or found:
        options |= {"config": config, "key_mapping": _TEXT_MODEL_NAMES if inner else None}
    try:
        with _keeping_fp32(config, placement), _quietly() if inner else nullcontext():
            if found:
                config.quantization_config = found | ({"dequantize": True} if dequantises else {})
            model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    except (SafetensorError, OSError, ValueError, RuntimeError, ImportError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"The model in {folder} does not load: {error}") from error
    if missing := loading["missing_keys"]:  # transformers would draw them at random
        raise InputError(f"The model in {folder} lacks {len(missing)} weight(s), such as {min(missing)}.")
    if inner:
        vars(model).pop("_weight_conversions", None)  # or it would be saved under the names that it came with
    if dequantises:  # it may have unpacked them to bf16
        placement.move(model.requires_grad_(False))
        model.requires_grad_()
    _without_router_logits(model.config)
    return model if placement.hollow else _saying_what_is_tied(model)


def _without_router_logits(config: Any) -> None:
    """Turns off router logits, with which the model's first output would be its load-balancing loss."""
    if getattr(text := config.get_text_config(), "output_router_logits", False):
        text.output_router_logits = False


def _saying_what_is_tied(model: Any) -> Any:
    if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences transformers' warnings, such as its list of the weights that it left out."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)


@contextmanager
def _keeping_fp32(config: Any, placement: Placement) -> Iterator[None]:
    """Keeps some weights in fp32. transformers loads all in one dtype, except those that the model's class lists."""
    if placement.frozen_dtype == torch.float32:
        yield
        return
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    wide = [name for name, dtype in placement.dtypes(shapes).items() if dtype == torch.float32]
    wide += [name for name, buffer in shapes.named_buffers() if buffer.is_floating_point()]
    kind = type(shapes)
    listed = kind._keep_in_fp32_modules_strict
    kind._keep_in_fp32_modules_strict = [f"^{re.escape(name)}$" for name in wide]
    try:
        yield
    finally:
        kind._keep_in_fp32_modules_strict = listed


def _with_wide_residual(model: Any) -> Any:
    model.get_input_embeddings().register_forward_hook(_widen_output)
    return model


def _widen_output(module: torch.nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
    return widened(output)


def workspace_of(folder: Path) -> Workspace:
    """Returns the workspace of the run that this model belongs to, which has the copy of its base."""
    parents = folder.absolute().parents
    return Workspace(parents[2] if len(parents) > 2 and parents[1].name == "runs" else None)


def write_merged(adapter: Path, workspace: Workspace, destination: Path) -> None:
    load_model(adapter, workspace).save_pretrained(destination)
    copy_tokenizer(base_of_adapter(adapter, workspace).folder, destination)
    copy_tokenizer(adapter, destination)


def copy_tokenizer(folder: Path, destination: Path) -> None:
    for file in tokenizer_files(folder):
        shutil.copyfile(file, destination / file.name)


def write_tokenizer(vocabulary: Vocabulary, destination: Path, begin: bool = False) -> None:
    """Saves a tokenizer that AutoTokenizer loads as it is. With `begin`, it puts the begin token in front of a text."""
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_str(vocabulary.tokenizer.to_str())
    special = vocabulary.special
    ids = {"bos_token": special.bos, "eos_token": special.eos, "pad_token": special.pad}
    names = {role: tokenizer.id_to_token(id_) for role, id_ in ids.items() if id_ < vocabulary.size}
    if begin:
        bos = names["bos_token"]
        tokenizer.post_processor = processors.TemplateProcessing([bos, "$A"], special_tokens=[(bos, special.bos)])
    chat = vocabulary.chat or {"template": None, "tokens": {}}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=chat["template"], **names | chat["tokens"]
    ).save_pretrained(destination)
