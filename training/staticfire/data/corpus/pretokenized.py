"""A folder that another program tokenised: train.bin (uint16), tokenizer.json and meta.json."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from staticfire.config.console import progress
from staticfire.config.errors import InputError
from staticfire.config.storage import json_sha256
from staticfire.data.corpus.folder import CorpusWriter
from staticfire.data.corpus.split import HELD_OUT_SHARE
from staticfire.data.readers.decoding import DataFile
from staticfire.data.readers.sources import content_sha256
from staticfire.data.tokenizer import TOKENIZER_FILE, id_count, load_tokenizer

FILES = ("train.bin", TOKENIZER_FILE, "meta.json")
_BLOCK_TOKENS = 1 << 20


@dataclass(frozen=True)
class Pretokenized:
    folder: Path
    seq_len: int
    vocab_size: int
    n_tokens: int

    @classmethod
    def find(cls, folder: Path) -> "Pretokenized | None":
        """Returns the folder's description after checking it, or None if the folder has no train.bin."""
        if not (folder / "train.bin").is_file():
            return None
        for name in FILES:
            if not (folder / name).is_file():
                raise InputError(f"{folder} has train.bin but no {name}. It needs: {', '.join(FILES)}.")
        path = folder / "meta.json"
        try:
            meta = json.loads("".join(DataFile(path).blocks()))
        except json.JSONDecodeError as error:
            raise DataFile(path).refuse(error.lineno, f"not valid JSON: {error.msg}.") from None
        keys = ("seq_len", "vocab_size", "n_tokens")
        for key in keys:
            if not isinstance(meta, dict) or type(meta.get(key)) is not int or meta[key] <= 0:
                raise InputError(f"{path}: {key} must be there, as a whole number above 0.")
        if (size := (folder / "train.bin").stat().st_size) != 2 * meta["n_tokens"]:
            raise InputError(
                f"{folder / 'train.bin'} has {size:,} bytes, but {meta['n_tokens']:,} uint16 tokens (n_tokens "
                f"in meta.json) take {2 * meta['n_tokens']:,}. It is cut short or not uint16: write it again."
            )
        return cls(folder, *(meta[key] for key in keys))

    @property
    def label(self) -> str:
        return self.folder.resolve().name

    def fingerprint(self) -> str:
        return json_sha256([content_sha256(self.folder / name) for name in FILES])

    def convert(self, destination: Path, seq_len: int) -> None:
        """Copies the tokens into a corpus, checking each, and holds out the last 5%."""
        tokenizer = load_tokenizer(self.folder / TOKENIZER_FILE)
        known = min(id_count(tokenizer), self.vocab_size)
        writer = CorpusWriter(destination, tokenizer, self.vocab_size)
        training = round(self.n_tokens * (1 - HELD_OUT_SHARE))
        path = self.folder / "train.bin"
        with path.open("rb") as file, progress("Copying", self.n_tokens) as show:
            for start in range(0, self.n_tokens, _BLOCK_TOKENS):
                ids = np.frombuffer(file.read(2 * _BLOCK_TOKENS), "<u2")
                if len(bad := np.flatnonzero((ids >= known) | (ids == writer.special_ids.mask))):
                    id_ = ids[bad[0]]
                    cause = f"beyond the vocabulary of {known:,}" if id_ >= known else "the mask token"
                    raise InputError(
                        f"{path}, token {start + bad[0]:,}: id {id_} is {cause}. "
                        "Tokenise the text again with this folder's tokenizer."
                    )
                cut = max(training - start, 0)
                writer.train.write(ids[:cut])
                writer.val.write(ids[cut:])
                show(start + len(ids), f"{start + len(ids):,} tokens")
        digest = json_sha256([writer.train.summary()["sha256"], writer.val.summary()["sha256"]])
        writer.finish(seq_len, {"text_sha256": digest, "seq_len": self.seq_len})
