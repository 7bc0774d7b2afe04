"""Fine-tuning a sentence encoder: each query's embedding is drawn towards a learnt vector of its slug.

Those vectors start as the slugs' centroids, so the first steps do not undo what the encoder knows. They serve training
alone: the router's classifier is fitted to the finished embeddings.

Shapes: B rows, T positions, R training rows, Q held-out queries, C slugs, D width.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from staticfire.config.console import hushed
from staticfire.config.storage import write_json
from staticfire.data.corpus.order import shuffled
from staticfire.engine.task import Share
from staticfire.features.routing.combination import Combination
from staticfire.features.routing.encoder import SentenceEncoder
from staticfire.features.routing.encoder_files import ENCODER_FOLDER, OnnxEncoder, of_like_length
from staticfire.features.routing.evaluation import held_out_sample, routing_metrics, sample_routes
from staticfire.features.routing.folder import FROZEN_FILE, WITHOUT_HELD_OUT, copy_router_files
from staticfire.features.routing.lexical import FILES, Lexical
from staticfire.features.routing.linear import (
    CENTROID_SCALE,
    Ridge,
    Scores,
    Vectors,
    in_fp32,
    log_probabilities,
    log_softmax,
    read_arrays,
    write_arrays,
)
from staticfire.features.routing.note_index import stored_notes, write_index
from staticfire.features.routing.preparing import ALL_ROWS_FOLDER, CENTROIDS_FILE, CROSS_VALIDATED_FILE, cross_validated
from staticfire.features.routing.router import Router
from staticfire.features.routing.rows import Routes, TrainingRows, held_out_routes
from staticfire.models.base import ABOUT_FILE, MODEL_VERSION, ROUTER_MODEL
from staticfire.models.lora import Lora, adapter_off

_TOKENS_A_QUERY = 16
"""The assumed length of a query, which turns --eval-tokens into a number of queries."""


@dataclass(frozen=True)
class QueryBatch:
    ids_BT: Tensor
    mask_BT: Tensor
    targets_B: Tensor
    """The index of each row's slug, or -1 in an empty row."""
    groups: tuple[tuple[int, int, int], ...]
    """The start, end and length of each group of about equally long rows. A CPU runs each group separately."""


class _Network(nn.Module):
    def __init__(self, encoder: SentenceEncoder, centroids_CD: Vectors) -> None:
        super().__init__()
        self.encoder = encoder
        self.slugs_CD = nn.Parameter(torch.tensor(centroids_CD))

    def logits(self, embeddings_BD: Tensor) -> Tensor:
        with torch.autocast(embeddings_BD.device.type, enabled=False):  # 16 bits cannot tell near cosines apart
            return CENTROID_SCALE * embeddings_BD @ nn.functional.normalize(self.slugs_CD.float(), dim=1).T


class EncoderTask:
    loss_names = ("encoder_loss",)
    is_warm_start = False
    """Whether a language model follows, to be weighed against this encoder's cross-validated scores."""

    def __init__(
        self, data: Path, lora: Lora, batch: int, tokens_per_step: int, seq_len: int, query_dropout: float, seed: int
    ) -> None:
        """`data` is the folder of the prepared data."""
        self.tokens_per_step = tokens_per_step
        self._data = data
        self._lora = lora
        self._batch = batch
        self._query_dropout = query_dropout
        self._seed = seed
        self._rows = TrainingRows.read(data)
        self._forward: Callable[[Tensor, Tensor], Tensor]
        self._forward = self._encoder = SentenceEncoder(data / ENCODER_FOLDER)
        self._encoder.add_lora(lora, seed)
        self.model = _Network(self._encoder, read_arrays(data / CENTROIDS_FILE)["centroids"])
        self._tuning = self._rows.tuning
        self._seq_len = seq_len
        self._router: Router | None = None

    def hidden_matrices(self) -> list[str]:
        return [name for name, _ in self.model.named_parameters() if ".lora_" in name]

    def blocks(self) -> list[nn.Module]:
        """Returns no blocks, because processes may take different numbers of passes through them."""
        return []

    def configure(self, *, compiled: bool, grad_ckpt: bool) -> None:
        self._forward = torch.compile(self._encoder, dynamic=True) if compiled else self._encoder
        for block in self._encoder.blocks():
            vars(block).pop("forward", None)
            if grad_ckpt:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def micro_batches(self, step: int, share: Share) -> Iterator[QueryBatch]:
        positions = range(step * self._batch, (step + 1) * self._batch)
        generator = np.random.default_rng([self._seed, step])
        chosen_B = self._tuning[[shuffled(at, len(self._tuning), self._seed) for at in positions]]
        rows = []
        for ids in (self._tokens[at] for at in chosen_B):
            inner = ids[1:-1][: self._seq_len]
            kept = [token for token in inner if generator.random() >= self._query_dropout] or inner
            rows.append([*ids[:1], *kept, *ids[1:][-1:]])
        for part in share.parts(np.argsort([len(row) for row in rows], kind="stable")):
            own = [rows[at] for at in part[part >= 0]] or rows[:1]
            targets_B = self._rows.targets_R[chosen_B[part[part >= 0]]] if part[0] >= 0 else np.array([-1])
            groups = tuple((at[0], at[-1] + 1, len(own[at[-1]])) for at in of_like_length(own, 2**31, 1.5))
            yield QueryBatch(*self._encoder.padded(own), torch.from_numpy(targets_B), groups)

    def loss(self, micro_batch: QueryBatch) -> tuple[Tensor, Tensor]:
        ids_BT = micro_batch.ids_BT
        mask_BT = micro_batch.mask_BT
        targets_B = micro_batch.targets_B
        groups = micro_batch.groups if ids_BT.device.type == "cpu" else [(0, *ids_BT.shape)]
        parts = [
            self._forward(ids_BT[start:end, :length], mask_BT[start:end, :length]) for start, end, length in groups
        ]
        total = nn.functional.cross_entropy(
            self.model.logits(torch.cat(parts)), targets_B, ignore_index=-1, reduction="sum"
        )
        return total / self._batch, torch.stack([total.detach(), (targets_B >= 0).sum()])[None]

    def finish(self, check: Callable[[], None]) -> None:
        """Fits the classifier, and how it is combined with the cheap routers."""
        rows = self._rows
        is_notes = stored_notes(self._data) is not None
        with hushed(warnings=True):  # preparing the data has warned of long queries
            self._embeddings_RD = self._encoder.encode(rows.queries, check)
        ridge, self._left_out = Ridge.fit(self._embeddings_RD, rows.targets_R, rows.calibration_Q, balanced=is_notes)
        combination = Combination.fit(self._left_out | cross_validated(self._data), rows.targets_R[rows.calibration_Q])
        parts = {"encoder": (self._encoder, ridge), "combination": combination}
        self._router = Router(None, None, Lexical.read(self._data), 0, **parts)  # type: ignore[arg-type]

    def evaluate(self, rows: int, most_tokens: int, check: Callable[[], None]) -> dict[str, float]:
        """Returns held-out metrics: before `finish` only the loss, as the classifier needs a pass over all rows."""
        queries, slugs = held_out_sample(self._data, max(most_tokens // _TOKENS_A_QUERY, 1))
        places = {slug: at for at, slug in enumerate(self._rows.slugs)}
        known = [(at, places[slug]) for at, slug in enumerate(slugs) if slug in places]
        figures = {}
        if known:
            embeddings_QD = torch.from_numpy(self._encoder.encode(queries, check)).to(self.model.slugs_CD.device)
            logs_QC = log_softmax(self.model.logits(embeddings_QD).cpu().numpy())
            figures["encoder_val_loss"] = -float(logs_QC[tuple(zip(*known, strict=True))].mean())
        if not self._router:
            return figures
        with adapter_off(self._encoder):
            frozen_QC = log_probabilities(self._encoder.encode(queries, check), read_arrays(self._data / FROZEN_FILE))
        scores: dict[str, Scores] = self._router.scores(queries, check=check) | {"frozen": frozen_QC}
        return routing_metrics(scores, self._rows.slugs, slugs) | figures

    def samples(self, check: Callable[[], None]) -> dict[str, str]:
        assert self._router
        return sample_routes(self._router, self._data, check)

    @torch.no_grad()
    def finish_from(self, weights: Path) -> None:
        """Loads a checkpoint's weights, and then calls `finish`."""
        for name, values in load_file(weights).items():
            self.model.get_parameter(name).copy_(values)
        self.finish(lambda: None)

    def describe_model(self, folder: Path) -> None:
        assert self._router and self._router.encoder, "the last step is followed by `finish`"
        trained = load_file(folder / "model.safetensors")
        adapter = {name.removeprefix("encoder."): values for name, values in trained.items() if ".lora_" in name}

        (encoder := SentenceEncoder(self._data / ENCODER_FOLDER)).write_tuned(adapter, self._lora, folder)
        self._router.combination.write(folder)
        if notes := stored_notes(self._data):
            write_index(folder, folder, notes, dict(zip(self._rows.queries, self._embeddings_RD, strict=True)))
        else:
            self._write_classifiers(self._router.encoder[1], folder)
        if self.is_warm_start:
            write_arrays(folder / CROSS_VALIDATED_FILE, in_fp32(self._left_out))
        parameters = sum(weight.numel() for weight in encoder.parameters())
        write_json(folder / "config.json", {"model_type": ROUTER_MODEL, "parameters": parameters})
        write_json(folder / ABOUT_FILE, {"format_version": MODEL_VERSION, "examples": Routes.kind})

    def _write_classifiers(self, ridge: Ridge, folder: Path) -> None:
        """Writes the classifiers, refitted with the held-out rows. That is free, and gains half a point on few rows."""
        data = self._data
        if (all_rows := data / ALL_ROWS_FOLDER).is_dir():
            (folder / WITHOUT_HELD_OUT).mkdir()
            ridge.write(folder / WITHOUT_HELD_OUT)
            copy_router_files(data, folder / WITHOUT_HELD_OUT, (*FILES, FROZEN_FILE))
            (queries, slugs) = held_out_routes(all_rows)
            data = all_rows
            with hushed(warnings=True):
                embeddings_RD = np.concatenate([self._embeddings_RD, OnnxEncoder(folder).encode(queries)])
            ridge, _ = Ridge.fit(embeddings_RD, np.concatenate([self._rows.targets_R, self._rows.places(slugs)]))
        ridge.write(folder)
        copy_router_files(data, folder, (*FILES, FROZEN_FILE))

    @functools.cached_property
    def _tokens(self) -> list[list[int]]:
        with hushed(warnings=True):
            return self._encoder.read(self._rows.queries)
