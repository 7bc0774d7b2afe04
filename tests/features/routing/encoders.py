"""A small random sentence encoder, and queries whose slug follows from one word."""

import csv
import random

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.running import prose

# Two begin others, and one is markup.
WORDS = {"pump": "fuel", "pump_stops": "slowly", "pump_stops_then": "brightly", "valve": "under", "<b>é": "café"}
FILLER = ["the", "a", "rocket", "engine", "over", "and", "then", "burns"]


def routes(count, seed=0):
    generator = random.Random(seed)
    return [
        (" ".join([*generator.sample(FILLER, 3), word]), slug) for _ in range(count) for slug, word in WORDS.items()
    ]


def write_sheet(path, rows, header=("text", "category"), encoding="utf-8", **options):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **options).writerows([header, *rows])
    return path


def save_encoder(folder, family="bert"):
    """As transformers saves it. sentence-transformers pools such a model by the mean."""
    letters = [prefix + letter for prefix in ("", "##") for letter in "abcdefghijklmnopqrstuvwxyz0123456789"]
    words = sorted({*prose(2000).lower().split(), *FILLER, *WORDS.values(), "cafe", "turbine", "spins"} - {*letters})
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *letters, *words]
    tokenizer = Tokenizer(models.WordPiece({token: at for at, token in enumerate(tokens)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    specials = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "pad", "sep", "unk")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=40, **specials).save_pretrained(
        folder
    )
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokens), pad_token_id=1, max_position_embeddings=48, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    model.get_input_embeddings().weight.data *= 8  # so that words outweigh positions
    model.save_pretrained(folder)
    return folder
