"""A frozen model's greedy answers with their hidden states, generated in batches when training first needs them.

Each batch is a file in the workspace's cache, named by the model and the prompts. So an interrupted run loses one
batch at most, and another run on the same prompts pays for none.
"""

import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from staticfire.config.console import counted, duration, say, warn
from staticfire.config.storage import file_sha256, full_disk_errors, json_sha256
from staticfire.data.corpus.order import permute, shuffled
from staticfire.engine.task import CacheAccess
from staticfire.grading.rows import PromptRow
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.streams import Stream
from staticfire.models.language_model import LanguageModel

ANSWERS_FOLDER = "answers"
_VERSION = 1


Kept = Literal["all states", "the answer's states", "tokens"]
Ask = Callable[[PromptRow], tuple[list[int], int]]
"""Gives a row's prompt in the model's tokens, and the most tokens of its answer."""


class Answer(NamedTuple):
    tokens_L: Tensor
    """The prompt without its first token, if that is kept, and the answer."""
    states_LD: Tensor
    """The hidden state that predicted each of them. Its width is 0 if only the tokens are kept."""
    start: int
    """Where the answer begins."""


class Answers:
    """A model's answers to the prompts, in a fixed, shuffled order, so that a batch is a fair sample of them."""

    def __init__(
        self, model: LanguageModel, identity: str, rows: Sequence[PromptRow], ask: Ask, batch: int, kept: Kept
    ) -> None:
        self._model = model
        self._identity = identity
        self._rows = rows
        self._ask = ask
        self._kept = kept
        self._batch = batch
        self._local = tempfile.TemporaryDirectory(prefix="staticfire-")  # no file may stay open on a volume
        self.cache: CacheAccess | None = None
        """The cache that stores the answers. Without it, nothing outlives this object."""

    def __len__(self) -> int:
        return len(self._rows)

    def row(self, place: int) -> PromptRow:
        return self._rows[permute(place, len(self._rows), 0)]

    def places(self, numbers: range, seed: int) -> list[int]:
        """Returns the places of a run's rows. The first epoch takes the answers in the order of their generation."""
        return [number if number < len(self) else shuffled(number, len(self), seed) for number in numbers]

    def get(self, place: int, check: Callable[[], None]) -> Answer:
        number, index = divmod(place, self._batch)
        if not (path := Path(self._local.name, f"{number}.safetensors")).exists():
            self._fetch(number, path, check)
        with safe_open(path, "pt") as stored:
            begin, start, end = stored.get_tensor("bounds")[index].tolist()
            return Answer(stored.get_slice("tokens")[begin:end], stored.get_slice("states")[begin:end], start - begin)

    def _fetch(self, number: int, path: Path, check: Callable[[], None]) -> None:
        places = range(len(self))[number * self._batch :][: self._batch]
        prompts, room = zip(*(self._ask(self.row(place)) for place in places), strict=True)
        folder = f"{ANSWERS_FOLDER}/{self._identity}"
        key = json_sha256([_VERSION, prompts, room, *([] if self._kept == "all states" else [self._kept])])[:16]
        advice = "Free some disk space, or lower --limit, and repeat the command."
        with full_disk_errors(advice):
            if not (self.cache and _copy_stored(self.cache, folder, key, path)):
                started = time.monotonic()
                streams = self._generate(prompts, room, check)
                _write(streams, path, with_prompts=self._kept == "all states")
                tokens = sum(len(stream.ids) for stream in streams)
                seconds = time.monotonic() - started
                say(
                    f"Answered prompts {places[0] + 1:,} to {places[-1] + 1:,} of {len(self):,}: "
                    f"{counted(tokens, 'token')} in {duration(seconds)}."
                )
                if self.cache:
                    with self.cache(True) as root:
                        (root / folder).mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(path, root / folder / f"{key}-{file_sha256(path)[:16]}.safetensors")

    def _generate(self, prompts: Sequence[list[int]], room: Sequence[int], check: Callable[[], None]) -> list[Stream]:
        batcher = self._model.batcher(self._batch, keep_states=self._kept != "tokens")
        streams = list(map(batcher.add, prompts, (DecodingFlags(temperature=0, max_new_tokens=most) for most in room)))
        batcher.finish_all(lambda changed: check())
        return streams


def _copy_stored(cache: CacheAccess, folder: str, key: str, path: Path) -> bool:
    """Copies a cached batch to `path`, and returns whether a sound one was found. A file's name ends with its hash."""
    with cache(False) as root:
        for stored in sorted((root / folder).glob(f"{key}-*.safetensors")):
            shutil.copyfile(stored, path)
            if stored.stem.endswith(file_sha256(path)[:16]):
                return True
            warn(f"{stored} is damaged. Answering its prompts again.")
            path.unlink()
            stored.unlink(missing_ok=True)
    return False


def _write(streams: Sequence[Stream], path: Path, with_prompts: bool) -> None:
    tokens = list[int]()
    states = []
    bounds = []
    for stream in streams:
        own = [*stream.context[1:], *stream.ids] if with_prompts else stream.ids
        bounds.append((len(tokens), len(tokens) + len(own) - len(stream.ids), len(tokens) + len(own)))
        tokens += own
        states.append(torch.empty(len(own), 0) if stream.states is None else stream.states[-len(own) :])
    save_file({"tokens": torch.tensor(tokens), "states": torch.cat(states), "bounds": torch.tensor(bounds)}, path)
