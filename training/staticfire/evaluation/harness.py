"""Registers Staticfire's models in EleutherAI's lm-evaluation-harness, under the name `staticfire`.

staticfire harness --model staticfire --model_args model=RUN --tasks lambada_openai
"""

import contextlib
import json
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import lm_eval.models  # noqa: F401 - it registers its own models only while the registry is empty
import torch
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from staticfire.config.errors import InputError
from staticfire.config.flags import build_config
from staticfire.config.workspace import Workspace
from staticfire.engine.hardware import choose_hardware
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.language_model import LanguageModel
from staticfire.models.saved import SavedModel

T = TypeVar("T")
Pair = tuple[list[int], list[int]]
_AUTOMATIC_BATCH = 16
_USUAL_TOKENS = 256  # the harness's own default, so that scores compare with its other models'


class _Stopped(Exception):
    """The text has reached a stop string."""


@register_model("staticfire")
class StaticfireLM(LM):  # type: ignore[misc]
    """Runs `model`, which is a run, a folder or a Hub name. Other arguments are generate's, such as mode=speculative.

    Likelihoods come from the causal mode, because the diffusion mode has only a bound.
    """

    def __init__(
        self,
        model: str | LanguageModel,
        device: str | None = None,
        batch_size: Any = 1,
        max_batch_size: Any = None,
        **decoding: Any,
    ) -> None:
        super().__init__()
        # The harness's command line says cuda:0 when it was told nothing.
        self._device = choose_hardware("auto" if device in (None, "cuda:0") else str(device), "fp32").device
        if not isinstance(model, LanguageModel):
            model = SavedModel.find(str(model), Workspace()).load(self._device, Workspace())
        self._writer = model
        self._decoding = decoding
        self._writer.require_served(build_config(DecodingFlags, decoding))
        self._limit = self._writer.longest_context(DecodingFlags())[0]
        automatic = str(batch_size).startswith("auto")
        self._batch = (
            min(_AUTOMATIC_BATCH, int(max_batch_size or _AUTOMATIC_BATCH)) if automatic else int(batch_size or 1)
        )
        self._chats: dict[str, list[int]] = {}
        """The tokens of each rendered conversation. From its text, the template's special tokens could not be told
        from those that a message spells out."""
        self._name = uuid.uuid4().hex

    @property
    def tokenizer_name(self) -> str:
        """Returns a unique key for the harness's cache of rendered chats, whose tokens only this object knows."""
        return self._name

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return (self._writer.vocabulary.chat or {}).get("template", "") if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Renders a chat as in training. Without `add_generation_prompt`, the last message is an unfinished answer."""
        vocabulary = self._writer.vocabulary
        if add_generation_prompt:
            ids = vocabulary.prompt(chat_history)
        else:
            ids = vocabulary.prompt(chat_history[:-1]) + vocabulary.encode(chat_history[-1]["content"])
        self._chats[text := vocabulary.tokenizer.decode(ids, skip_special_tokens=False)] = ids
        return text

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return self._scores([self._pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        vocabulary = self._writer.vocabulary
        windows = []
        for (text,) in (request.args for request in requests):
            rolling = get_rolling_token_windows(vocabulary.encode(text), vocabulary.special.bos, self._limit, 1)
            windows.append(list(map(make_disjoint_window, rolling)))
        scores = iter(self._scores([window for own in windows for window in own]))
        return [sum(next(scores)[0] for _ in own) for own in windows]

    def generate_until(self, requests: list[Any]) -> list[str]:
        texts = {}
        alike = dict[str, list[int]]()
        for at, request in enumerate(requests):
            alike.setdefault(json.dumps(request.args[1], sort_keys=True, default=str), []).append(at)
        for places in alike.values():
            prompts = [requests[at].args[0] for at in places]
            options = normalize_gen_kwargs(requests[places[0]].args[1], _USUAL_TOKENS)
            stops = [stop for stop in options["until"] if stop]
            if options.get("do_sample") or self._decoding:
                written = [self._generate(prompt, options, stops) for prompt in prompts]
            else:
                written = self._greedy(prompts, options["max_gen_toks"], stops)
            for at, text in zip(places, written, strict=True):
                texts[at] = min([text, *(text.partition(stop)[0] for stop in stops)], key=len)
        return [texts[at] for at in range(len(requests))]

    def _opening(self, text: str) -> list[int]:
        return self._chats.get(text) or self._writer.opening(text)

    def _pair(self, context: str, continuation: str) -> Pair:
        vocabulary = self._writer.vocabulary
        begin = [self._writer.vocabulary.special.bos]
        if context in self._chats:
            return self._chats[context], vocabulary.encode(continuation)
        if not context.strip():
            return begin, vocabulary.encode(context + continuation)
        # A space belongs to the token that follows it.
        before = self._writer.opening(context.rstrip())
        whole = self._writer.opening(context + continuation)
        shared = next((at for at, (a, b) in enumerate(zip(before, whole, strict=False)) if a != b), len(before))
        return whole[:shared] or begin, whole[shared:]

    def _scores(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        if (longest := max((len(continuation) for _, continuation in pairs), default=0)) > self._limit:
            raise InputError(f"An answer has {longest:,} tokens, and the model reads {self._limit:,} at most.")
        fitting = [(context[len(answer) - self._limit - 1 :], answer) for context, answer in pairs if answer]
        scores = iter(self._in_batches(fitting, lambda pair: (len(pair[0]), pair[0]), self._writer.likelihoods))
        return [next(scores) if continuation else (0.0, True) for _, continuation in pairs]

    def _in_batches(
        self, items: list[Any], key: Callable[[Any], Any], work: Callable[[list[Any]], Sequence[T]]
    ) -> list[T]:
        """Runs `work` in batches, the longest items first, so that too large a batch fails at once."""
        order = sorted(range(len(items)), key=lambda at: key(items[at]), reverse=True)
        results = dict[int, T]()
        for start in range(0, len(order), self._batch):
            part = order[start : start + self._batch]
            results.update(zip(part, work([items[at] for at in part]), strict=True))
        return [results[at] for at in range(len(items))]

    def _greedy(self, prompts: list[str], most_tokens: int, stops: list[str]) -> list[str]:
        vocabulary = self._writer.vocabulary

        def write(contexts: list[list[int]]) -> list[str]:
            def text(place: int, ids: list[int]) -> str:
                return vocabulary.decode(ids, contexts[place][-4:])

            answers = self._writer.complete(
                contexts, most_tokens, is_done=lambda *answer: any(s in text(*answer) for s in stops)
            )
            return [text(place, ids) for place, ids in enumerate(answers)]

        room = max(self._limit - most_tokens, self._limit // 2)
        return self._in_batches([self._opening(prompt)[-room:] for prompt in prompts], len, write)

    def _generate(self, prompt: str, options: dict[str, Any], stops: list[str]) -> str:
        asked = {name: options.get(name) for name in ("top_k", "top_p")}
        asked["temperature"] = options.get("temperature", 1.0) if options.get("do_sample") else 0.0
        asked["max_new_tokens"] = options["max_gen_toks"]
        flags = build_config(DecodingFlags, asked | {"seed": int(torch.randint(2**31, ()))} | self._decoding)
        limit, at_once = self._writer.longest_context(flags)
        context = self._opening(prompt)[-(limit // 2 if at_once else limit) :]
        text = ""

        def watch(canvas: Any) -> None:
            nonlocal text
            text = self._writer.vocabulary.decode(canvas[: [*canvas, None].index(None)], context[-4:])
            if any(stop in text for stop in stops):
                raise _Stopped

        with contextlib.suppress(_Stopped):
            self._writer.continuation(context, flags, on_pass=watch)
        return text


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
