"""A hybrid model with its tokenizer: its folder, its nats on held-out rows, and what it can write."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer
from torch import Tensor

from staticfire.config.console import say
from staticfire.config.errors import InputError
from staticfire.config.storage import Json, is_sealed, read_json, verify, write_json
from staticfire.data.corpus.rows import TokenRows
from staticfire.data.tokenizer import TOKENIZER_FILE, SpecialIds, load_tokenizer
from staticfire.data.vocabulary import Vocabulary
from staticfire.engine.placement import Placement, Where
from staticfire.engine.task import Share, map_tensors
from staticfire.models.base import HYBRID, MODEL_VERSION
from staticfire.models.decoding import decoders
from staticfire.models.decoding.decoders import CachedTransformer
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.network import HybridNetwork, Network
from staticfire.models.decoding.sampler import Sampler
from staticfire.models.dense import static_share, summed_nats
from staticfire.models.hybrid.block_objective import BlockRows
from staticfire.models.hybrid.dense import DenseHybridBatch
from staticfire.models.hybrid.infilling import infill
from staticfire.models.hybrid.objective import Scoring, held_out_rows, hybrid_loss
from staticfire.models.hybrid.shape import ModelShape
from staticfire.models.hybrid.transformer import HybridTransformer
from staticfire.models.language_model import LanguageModel
from staticfire.models.metrics import Nats

# The bound is an estimate, so a small held-out set is masked several times over.
MOST_NOISE_DRAWS = 4


def noise_draws(rows: TokenRows, most_tokens: int) -> int:
    return min(max(most_tokens // rows.tokens_BT.size, 1), MOST_NOISE_DRAWS)


@torch.no_grad()
def hybrid_nats(
    model: HybridTransformer,
    special: SpecialIds,
    rows: TokenRows,
    micro_batch: int,
    draws: int,
    per_pass: int = 1,
    check: Callable[[], None] = lambda: None,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Returns each row's causal loss, and its diffusion bound when `per_pass` tokens are revealed at a time."""
    if model.head_VD.device.type == "xla":
        batches = map(DenseHybridBatch.of, _noised(model, special, rows, static_share(micro_batch), draws, per_pass))
        nats = summed_nats(batches, lambda batch: batch.logits(model, special.mask), (2, len(rows)), check)
    else:
        nats = np.zeros((2, len(rows)))
        for batch in _noised(model, special, rows, Share(micro_batch), draws, per_pass):
            check()
            on_device = map_tensors(batch, lambda tensor: tensor.to(model.head_VD.device))
            hybrid_loss(model, on_device, special.mask, nats_S := torch.empty_like(on_device.weights_S))
            np.add.at(nats, (batch.noisy_S.long().numpy(), batch.rows_S.numpy() % len(rows)), nats_S.cpu().numpy())
    return nats[0] / (max(draws, 1) if model.shape.block_size else 1), nats[1] / max(draws, 1)


def _noised(
    model: HybridTransformer, special: SpecialIds, rows: TokenRows, share: Share, draws: int, per_pass: int
) -> Iterator[Scoring]:
    if (size := model.shape.block_size) and draws:
        copies = rows[np.tile(np.arange(len(rows)), draws)]
        generator = np.random.Generator(np.random.PCG64(0))
        blocks = BlockRows.draw(copies, size, generator, per_pass=per_pass, scores_filler=False)
        return blocks.micro_batches(share, special)
    return held_out_rows(rows.tokens_BT, draws, special.pad, rows, per_pass).micro_batches(share, special)


_MOST_PER_PASS = 32


@dataclass(frozen=True)
class HybridModel(LanguageModel):
    transformer: HybridTransformer
    tokenizer: Tokenizer
    special: SpecialIds
    chat: Json | None = None
    answers: bool = False
    ar_fraction: float = 0.5
    in_training: bool = False

    @classmethod
    def load(cls, folder: Path | str, device: Where = "cpu") -> "HybridModel":
        """Loads a run's model/ folder."""
        folder = Path(folder)
        if not (folder / "model.safetensors").is_file():
            raise InputError(f"{folder} is not a model folder. A finished run has one, named model.")
        if is_sealed(folder):
            verify(folder)
        config = read_json(folder / "config.json", MODEL_VERSION)
        with torch.device("meta"):
            transformer = HybridTransformer(ModelShape(**config["shape"]))
        placement = Placement.of(device)
        stored = safe_open(folder / "model.safetensors", "pt")
        dtypes = placement.dtypes(transformer)
        names = stored.keys()
        weights = {name: stored.get_tensor(name).to(placement.device, dtypes.get(name)) for name in names}
        transformer.load_state_dict(weights, assign=True)
        since_version_2 = {name: config[name] for name in ("chat", "answers", "ar_fraction") if name in config}
        tokenizer = load_tokenizer(folder / TOKENIZER_FILE)
        special = SpecialIds(**config["special_ids"])
        return cls(transformer, tokenizer, special, **since_version_2)

    def describe(self, folder: Path) -> None:
        """Writes the files that stand beside model.safetensors."""
        (folder / TOKENIZER_FILE).write_text(self.tokenizer.to_str(), encoding="utf-8")
        config = {
            "format_version": MODEL_VERSION,
            "model_type": HYBRID,
            "shape": self.transformer.shape.as_json(),
            "special_ids": dataclasses.asdict(self.special),
            "chat": self.chat,
            "answers": self.answers,
            "ar_fraction": self.ar_fraction,
        }
        write_json(folder / "config.json", config)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:  # type: ignore[override]
        return Vocabulary(self.tokenizer, self.special, self.transformer.shape.vocab_size, self.chat)

    @property
    def seq_len(self) -> int:  # type: ignore[override]
        return self.transformer.shape.seq_len

    def causal_nats(self, rows: TokenRows, micro_batch: int) -> Nats:
        return hybrid_nats(self.transformer, self.special, rows, micro_batch, draws=0)[0]

    def diffusion_nats(self, rows: TokenRows, micro_batch: int, most_tokens: int) -> Iterator[tuple[int, Nats]]:
        if self.ar_fraction == 1:
            return
        size = self.transformer.shape.block_size
        draws = noise_draws(rows, most_tokens)
        powers = [2**power for power in range(_MOST_PER_PASS.bit_length()) if 2**power <= self.seq_len]
        for per_pass in sorted({count for count in powers if size % count == 0} | {size}) if size else powers:
            say(f"Scoring diffusion at {per_pass} token(s) a pass.")
            yield per_pass, hybrid_nats(self.transformer, self.special, rows, micro_batch, draws, per_pass)[1]

    @property
    def drafts(self) -> bool:
        return bool(self.transformer.shape.block_size) and 0 < self.ar_fraction < 1

    @torch.no_grad()
    def causal_logits(self, ids: Sequence[int], last: int) -> Tensor:
        if (window := self.transformer.shape.sliding_window) and len(ids) > window:
            raise InputError(f"{len(ids):,} tokens do not fit the model's sliding window of {window:,}. Give fewer.")
        cache = CachedTransformer(self.transformer)
        logits = cache.logits(cache.read(ids)[-last:])
        logits[:, self.special.mask : self.special.mask + 1] = -torch.inf  # as in training, if the head has it
        return logits

    def likelihoods(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        self.require_mode(DecodingFlags())
        found = []
        for (_, continuation), logits_TV in zip(pairs, self._logits_of(pairs), strict=True):
            nats = torch.nn.functional.cross_entropy(logits_TV, torch.tensor(continuation), reduction="sum")
            found.append((-float(nats), logits_TV.argmax(1).tolist() == continuation))
        return found

    @torch.no_grad()
    def _logits_of(self, pairs: Sequence[tuple[list[int], list[int]]]) -> Iterator[Tensor]:
        """Yields the logits before each token of each continuation. If they fit the context, all take one pass."""
        texts = [(context + rest)[:-1] for context, rest in pairs]
        counts = [len(rest) for _, rest in pairs]
        self.drop_stale_network()
        if not (network := self.prepared_network) or max(map(len, texts)) > self.longest_context(DecodingFlags())[0]:
            return (self.causal_logits(*each).cpu().double() for each in zip(texts, counts, strict=True))
        logits_SV = network.last_logits(texts, counts)
        logits_SV[:, self.special.mask : self.special.mask + 1] = -torch.inf  # as in training, if the head has it
        return (logits_TV.cpu().double() for logits_TV in logits_SV.split(counts))

    def network(self) -> Network:
        return HybridNetwork(self.transformer, self.in_training)

    def longest_context(self, flags: DecodingFlags) -> tuple[int, bool]:
        shape = self.transformer.shape
        whole_row = flags.mode == "diffusion" and not shape.block_size
        return shape.seq_len if whole_row else shape.longest_context, whole_row or bool(flags.suffix)

    def require_mode(self, flags: DecodingFlags) -> None:
        blocks = self.transformer.shape.block_size
        if flags.mode == "speculative" and not blocks and 0 < self.ar_fraction < 1:
            raise InputError("--mode speculative needs a block run. Train one with --block-size, or use --mode ar.")
        if flags.suffix and blocks and not self.ar_fraction:
            raise InputError(
                "--suffix needs a causal mode or a full-sequence run, because a block sees nothing after it. Train "
                "with --ar-fraction above 0, or with --full-sequence."
            )
        if (self.ar_fraction == 0 and flags.mode != "diffusion") or (self.ar_fraction == 1 and flags.mode != "ar"):
            raise InputError(
                f"The model was trained with --ar-fraction {self.ar_fraction:g}, so it cannot serve --mode "
                f"{flags.mode}. Use --mode {'ar' if self.ar_fraction else 'diffusion'}."
            )

    def decoder(
        self, sampler: Sampler, context: Sequence[int], count: int, suffix: Sequence[int]
    ) -> Iterator[decoders.Canvas]:
        model = self.transformer
        mask = self.special.mask
        if sampler.flags.mode == "speculative":
            return decoders.speculative(model, mask, sampler, context, count)
        if model.shape.block_size and suffix:
            return infill(model, mask, sampler, context, count, suffix)
        if model.shape.block_size:
            return decoders.block_diffusion(model, mask, sampler, context, count)
        return decoders.full_diffusion(model, mask, sampler, context, count, suffix)

    def sample(
        self,
        mode: Literal["ar", "diffusion"],
        tokens: int = 64,
        temperature: float = 0.8,
        seed: int = 0,
        check: Callable[[], None] = lambda: None,
        prompt: Sequence[int] | None = None,
    ) -> str:
        """Samples text from nothing, or an answer to the prompt's tokens, in either mode, trained or not."""
        if mode not in ("ar", "diffusion") or temperature <= 0 or not 0 < tokens <= self.seq_len:
            raise InputError(
                f"Sampling needs the mode 'ar' or 'diffusion', a temperature above 0, and from 1 to {self.seq_len} "
                "tokens."
            )
        flags = DecodingFlags(mode=mode, max_new_tokens=tokens, temperature=temperature, seed=seed)
        ids, _ = self.continuation(prompt or [self.special.bos], flags, (), lambda _: check(), may_end=bool(prompt))
        return self.vocabulary.decode([*(prompt or []), *ids])
