"""Speculative decoding with this model's drafter, for transformers' `custom_generate`.

    model.generate(**inputs, custom_generate=THIS_REPO_OR_FOLDER, trust_remote_code=True)

A draft stands only if the model itself chooses that token, so the text is that of a plain `generate`: the same
when greedy, and of the same distribution when sampled. `draft_tokens=N` fixes the drafts of a pass, which are otherwise
as many as pay on this machine. On an x86 CPU, the first call makes a packed copy of the model's matrices.
"""

import functools
import inspect
import time
import warnings
import weakref
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from staticfire.models.decoding.pace import Pace
from staticfire.models.decoding.packing import packed, weights_state
from staticfire.models.drafter.network import Drafter, Tables

_PLAIN_ONLY = ("return_dict_in_generate", "prompt_lookup_num_tokens", "guidance_scale", "assistant_model")


class _Prepared(NamedTuple):
    state: object
    model: Any
    drafter: Drafter
    tables: Tables
    pace: Pace


_PREPARED: "weakref.WeakKeyDictionary[Any, _Prepared]" = weakref.WeakKeyDictionary()


def generate(model: Any, inputs: Tensor | None = None, draft_tokens: int | None = None, **options: Any) -> Any:
    options.pop("custom_generate", None)
    plain = functools.partial(transformers.GenerationMixin.generate, model, inputs, **options)
    settings = (options.get("generation_config") or model.generation_config).to_dict() | options
    ids = options.get("input_ids", inputs)
    mask = options.get("attention_mask")
    single = ids is not None and len(ids) == 1 and (mask is None or mask.all())
    several = any((settings.get(name) or 1) > 1 for name in ("num_beams", "num_return_sequences"))
    if not single or several or any(map(settings.get, _PLAIN_ONLY)):
        warnings.warn("Decoding without drafts: they are for one unpadded prompt, and token ids alone.", stacklevel=2)
        return plain()
    return plain(custom_generate=functools.partial(_decode, options.get("streamer"), draft_tokens))


def _prepared(model: Any) -> _Prepared:
    state = weights_state(model)
    if model not in _PREPARED or _PREPARED[model].state != state:
        revision = getattr(model.config, "_commit_hash", None)
        path = transformers.utils.cached_file(model.name_or_path, "drafter.safetensors", revision=revision)
        drafter = Drafter.load(str(path), model.device)
        tables = drafter.tables(model.get_input_embeddings().weight, model.get_output_embeddings().weight)
        _PREPARED[model] = _Prepared(
            state, packed(model) if model.device.type == "cpu" else None, drafter, tables, Pace()
        )
    return _PREPARED[model]


def _decode(
    streamer: Any,
    fixed: int | None,
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **_: Any,
) -> Tensor:
    faster, drafter, tables, pace = _prepared(model)[1:]
    model = faster or model
    cache = transformers.DynamicCache()
    text = input_ids
    memories = list[Tensor]()
    known = inspect.signature(model.base_model.forward).parameters
    cached = {"cache" if "cache" in known else "past_key_values": cache}
    done = False
    while not done:
        read = cache.get_seq_length()
        started = time.perf_counter()
        drafting = bool(read and (fixed or pace.drafting))
        drafts = text[:, :0]
        if drafting:
            memories = [torch.cat(memories, 1)]
            most = min(fixed or drafter.shape.block_size, drafter.shape.block_size)
            last = text.new_tensor([read - 1])
            least = 0.0 if fixed else pace.least_chance(most)
            tokens, chances = drafter.draft(tables, memories[0], text[:, 1:], last, most, least)
            width = most if fixed else pace.width(chances.cpu().double().numpy(), time.perf_counter() - started)
            drafts = tokens[:, :width].long()
        drafted = time.perf_counter()
        before = text.shape[1]
        width = drafts.shape[1]

        states = model.base_model(torch.cat([text[:, read:], drafts], 1), use_cache=True, **cached)[0]
        for at, logits in enumerate(model.get_output_embeddings()(states[0, -1 - width :]).float()):
            scores = logits_processor(text, logits[None])
            token = scores.softmax(-1).multinomial(1) if generation_config.do_sample else scores.argmax(-1, True)
            text = torch.cat([text, token], 1)
            if streamer:
                streamer.put(token[0].cpu())
            done = bool(stopping_criteria(text, scores).all())
            if done or at == width or token != drafts[0, at]:
                break
        kept = text.shape[1] - 1
        if rejected := cache.get_seq_length() - kept:
            cache.crop(-rejected)
        positions = torch.arange(read, kept, device=text.device)
        memories.append(drafter.memories(tables, states[:, : kept - read], text[:, read + 1 :], positions))
        if read:
            gained = [text.shape[1] - before]
            pace.record(width, time.perf_counter() - drafted, drafted - started if drafting else None, gained)
    if streamer:
        streamer.end()
    return text
