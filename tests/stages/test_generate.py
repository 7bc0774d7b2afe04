"""Decoding in each mode, and the generate stage."""

import collections
import itertools
import os
import pty
import subprocess
import sys

import pytest
import torch
from scipy import stats

from staticfire.config.errors import InputError
from staticfire.data.tokenizer import SpecialIds, train_tokenizer
from staticfire.data.vocabulary import Vocabulary
from staticfire.models.decoding.decoders import CachedTransformer
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.sampler import Sampler
from staticfire.models.hybrid import infilling
from staticfire.models.hybrid.model import HybridModel
from staticfire.models.hybrid.shape import ModelShape
from staticfire.models.hybrid.transformer import HybridTransformer
from tests.bases import refusal, stage, write_rows
from tests.running import ROOT, prose, train

BLOCK = 4


@pytest.fixture(scope="module")
def folders(text_file, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STATICFIRE_HOME", str(tmp_path_factory.mktemp("models")))
        flags = {"seq_len": 48, "batch": 8, "mode_embedding": True, "vocab_size": 360}
        block = train(text_file, steps=150, block_size=BLOCK, **flags).result["model"]
        return {"block": block, "full": train(text_file, steps=20, full_sequence=True, **flags).result["model"]}


@pytest.fixture(scope="module")
def block(folders):
    return HybridModel.load(folders["block"])


@pytest.fixture(scope="module")
def full(folders):
    return HybridModel.load(folders["full"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_greedy_speculation_equals_ar_on_100_prompts_and_never_takes_more_passes(folders, device):
    model, lengths, saved = HybridModel.load(folders["block"], device), set(), 0
    for number, line in enumerate(prose(8000, seed=5).splitlines()[:100]):
        prompt, settings = line[: number % 50], {"temperature": 0, "max_new_tokens": 60 if number % 20 == 0 else 11}
        plain, drafted = (model.generate(prompt, mode=mode, **settings) for mode in ("ar", "speculative"))
        assert (drafted.ids, drafted.text) == (plain.ids, plain.text)
        assert drafted.forward_passes <= plain.forward_passes == plain.new_tokens
        lengths.add(len(model.opening(prompt)) % BLOCK)
        saved += plain.forward_passes - drafted.forward_passes
    assert (number, lengths) == (99, set(range(BLOCK)))
    assert saved > 50, "drafts must be accepted, or this proves nothing"


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"temperature": 1.0}, {"temperature": 1.5, "top_k": 2}], ids=str)
def test_sampled_speculation_has_the_distribution_of_ar(settings):
    torch.manual_seed(1)
    transformer = HybridTransformer(ModelShape(260, 16, 1, 2, 24, 16, block_size=3))
    transformer.embedding.weight.data /= 3
    model = HybridModel(transformer, train_tokenizer([""], 260), SpecialIds(0, 1, 2, 3))
    letters, length, draws = [10, 11, 12], 4, 700
    banned = [id_ for id_ in range(260) if id_ not in letters]
    exact, sampler = {}, Sampler(DecodingFlags(**settings), banned)
    for text in itertools.product(letters, repeat=length):
        exact[text] = float(
            sampler.distribution(model.causal_logits([1, *text[:-1]], length))[range(length), text].prod()
        )

    def sampled(sampler_type):
        sampler, counts, passes = sampler_type(DecodingFlags(mode="speculative", **settings), banned), [], 0
        with torch.no_grad():
            for _ in range(draws):
                counts.append(tuple((canvases := list(model.decoder(sampler, [1], length, ())))[-1]))
                passes += len(canvases)
        seen = collections.Counter(counts)
        assert 2.2 * draws < passes + (sampler_type is not Sampler) * draws < 3.9 * draws, (
            "some drafts stand, and some fall"
        )
        common = [text for text, odds in exact.items() if odds * draws >= 5]
        observed, expected = [seen[text] for text in common], [exact[text] * draws for text in common]
        rest = max(draws - sum(expected), 1e-9)
        return stats.chisquare([*observed, draws - sum(observed)], [*expected, rest], sum_check=False).pvalue

    class Credulous(Sampler):
        def uniform(self):
            return super().uniform() * (sys._getframe(1).f_code.co_name == "draw")

    assert sampled(Sampler) > 0.01
    assert "top_k" in settings or sampled(Credulous) < 1e-4, "the test must be able to tell a wrong rule"


@torch.no_grad()
def test_cached_logits_agree_with_uncached_in_pieces_of_any_size_and_after_a_rewind(block):
    ids = torch.randint(4, 300, (300,), generator=torch.Generator().manual_seed(0))
    expected, cache = block.transformer(ids[None], 1, torch.zeros(1))[0], CachedTransformer(block.transformer)
    for start, end in itertools.pairwise([0, 5, 6, 7, 11, 200, 201, 300]):
        cache.read([9, 9, 9])
        cache.length = start
        torch.testing.assert_close(cache.read(ids[start:end].tolist()), expected[start:end], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("mode", ["ar", "diffusion", "speculative"])
def test_any_length_from_an_empty_prompt_has_no_special_token_and_follows_the_seed(block, mode):
    first, again, other = (block.generate("", mode=mode, max_new_tokens=70, temperature=9, seed=s) for s in (1, 1, 2))
    assert first.ids == again.ids != other.ids
    assert max(first.new_tokens, other.new_tokens) == 70 > block.seq_len
    assert not {block.special.mask, block.special.pad, block.special.bos} & {*first.ids, *other.ids}


def test_steps_and_thresholds_decide_the_passes(block, full):
    def passes(model, **settings):
        flags = DecodingFlags(mode="diffusion", max_new_tokens=16, **settings)
        return model.continuation([model.special.bos], flags, may_end=False)[1]

    assert [passes(block, diffusion_steps=steps) for steps in (None, 1, 2, 99)] == [16, 4, 8, 16]
    assert [passes(full, diffusion_steps=steps, temperature=0) for steps in (None, 1, 5)] == [16, 1, 5]
    assert [passes(model, threshold=sure) for model in (block, full) for sure in (1e-9, 1)] == [4, 16, 1, 16]


@pytest.mark.parametrize("mode", ["ar", "diffusion", "speculative"])
def test_the_end_token_ends_the_text(block, mode, monkeypatch):
    free = block.generate("the", mode=mode, max_new_tokens=20, seed=3).ids
    monkeypatch.setattr(Vocabulary, "stop_ids", property(lambda self: {self.special.eos, free[9]}))
    monkeypatch.delitem(vars(block.vocabulary), "stop_ids")
    assert block.generate("the", mode=mode, max_new_tokens=20, seed=3).ids == free[: free.index(free[9]) + 1]


def test_infilling_keeps_both_ends_and_shows_its_masks(full):
    shown = []
    filled = full.generate("the café ", shown.append, mode="diffusion", suffix=" <|mask|> stops", max_new_tokens=6)
    assert filled.text == "the café " + filled.completion + " <|mask|> stops" == shown[-1]
    assert [text.count("░") for text in shown] == [5, 4, 3, 2, 1, 0]
    assert filled.ids != full.generate("the café ", mode="diffusion", suffix="é" * 8, max_new_tokens=6).ids


@pytest.mark.parametrize("flags", [{"temperature": 0, "threshold": 0.5}, {"diffusion_steps": 1}])
def test_a_block_model_fills_a_gap_with_what_suits_the_suffix(block, flags):
    ids, gap = block.opening(prose(2000, seed=5)), 2
    settings, with_suffix, without = DecodingFlags(mode="diffusion", max_new_tokens=gap, **flags), 0, 0
    for start in range(1, 241, 10):
        context, wanted, suffix = [ids[0], *ids[start : start + 8]], ids[start + 8 :][:gap], ids[start + 10 :][:6]
        filled, plain = (block.continuation(context, settings, each, may_end=False)[0] for each in (suffix, ()))
        assert len(filled) == gap
        with_suffix, without = with_suffix + (filled[-1] == wanted[-1]), without + (plain[-1] == wanted[-1])
    assert with_suffix >= without + 3


@torch.no_grad()
def test_candidates_for_a_gap_are_the_block_decoders_and_a_seed_repeats_them(block, monkeypatch):
    flags = {"mode": "diffusion", "max_new_tokens": 10, "suffix": " stops"}
    assert block.generate("the", **flags).ids == block.generate("the", **flags).ids
    monkeypatch.setattr(infilling, "CANDIDATES", 1)
    greedy, context = DecodingFlags(mode="diffusion", temperature=0, max_new_tokens=16), block.opening("the rocket")
    plain, filled = (block.continuation(context, greedy, suffix, may_end=False)[0] for suffix in ((), [40, 41]))
    assert filled[:8] == plain[:8]


def test_top_k_and_top_p_keep_the_likeliest():
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3, 9.0]).log()

    def odds(**settings):
        return Sampler(DecodingFlags(temperature=1, **settings), [4]).distribution(logits).tolist()

    assert odds() == pytest.approx([0.1, 0.4, 0.2, 0.3, 0])
    assert odds(top_k=2) == odds(top_p=0.6) == pytest.approx([0, 4 / 7, 0, 3 / 7, 0])
    assert odds(top_p=1e-9) == odds(top_k=3, top_p=0.4) == [0, 1, 0, 0, 0]
    assert Sampler(DecodingFlags(temperature=1e-320), [4]).distribution(logits).tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("kind", "flags", "cause"),
    [
        ("full", {"mode": "speculative"}, "needs a block run"),
        (
            "block",
            {"mode": "diffusion", "suffix": "x", "max_new_tokens": 48},
            "47 new ones. Lower",
        ),
        ("full", {"suffix": "x"}, "--suffix is for --mode diffusion"),
        ("block", {"prompt": "§" * 40}, "reads 48 at most"),
        ("full", {"mode": "diffusion", "max_new_tokens": 49}, "room for 48 new"),
        ("full", {"mode": "diffusion", "diffusion_steps": 2, "threshold": 0.5}, "only one"),
        ("full", {"prompt": "a\udcff"}, "not valid Unicode"),
        ("full", {"prompt": "a", "prompts": "b"}, "not both"),
        ("full", {"prompts": "absent.txt"}, "no such file"),
        ("full", {"temperature": -1}, "greater than or equal to 0"),
        ("full", {"run": "r"}, "either --run or --model"),
        ("full", {"device": "directml"}, "needs torch 2.4.1"),
    ],
)
def test_what_cannot_be_served_is_refused(folders, kind, flags, cause):
    assert cause in refusal("generate", model=folders[kind], **flags)


def test_a_run_must_exist_be_finished_and_have_learnt_the_mode(text_file):
    train(text_file, run="causal", steps=1, ar_fraction=1)
    train(text_file, run="failed", steps=10, lr=1e30)
    assert "Did you mean causal?" in refusal("generate", run="casual")
    assert "no finished model" in refusal("generate", run="failed")
    assert "Use --mode ar" in refusal("generate", run="causal", mode="diffusion")
    result = stage("generate", run="causal", prompt="the", max_new_tokens=5).result
    assert (result["text"][:3], result["forward_passes"]) == ("the", result["new_tokens"])
    assert result["tokens_per_second"] > 0


def test_a_file_of_prompts_gives_what_each_gives_alone(folders, block, tmp_path):
    prompts = ["the rocket", "naïve, valve"]
    (tmp_path / "a.txt").write_text("the rocket\r\n\r\nnaïve, valve\r\n", encoding="utf-16")
    (tmp_path / "a.csv").write_text('id;Prompt\n1;the rocket\n2;"naïve, valve"\n', encoding="utf-8-sig")
    write_rows(tmp_path / "a.jsonl", prompts)
    expected = [block.generate(prompt, seed=7 + n, max_new_tokens=4).text for n, prompt in enumerate(prompts)]
    for name in ("a.txt", "a.csv", "a.jsonl"):
        result = stage("generate", model=folders["block"], prompts=tmp_path / name, seed=7, max_new_tokens=4).result
        assert [each["text"] for each in result["generations"]] == expected
    (tmp_path / "a.txt").write_text("short\n" + "§" * 99)
    assert "a.txt, line 2: The prompt has" in refusal("generate", model=folders["block"], prompts=tmp_path / "a.txt")
    with pytest.raises(InputError, match="Did you mean temperature"):
        block.generate(temprature=0)


@pytest.mark.slow
def test_a_terminal_shows_the_text_as_it_unmasks(folders):
    screen, terminal = pty.openpty()
    words = [
        "generate",
        "--model",
        folders["full"],
        "--mode",
        "diffusion",
        "--prompt",
        "[red]",
        "--max-new-tokens",
        "6",
    ]
    options = {"cwd": ROOT, "env": os.environ | {"TERM": "xterm"}, "stdout": subprocess.PIPE, "stderr": terminal}
    process = subprocess.Popen([sys.executable, "local_runner.py", *words], **options)
    os.close(terminal)
    shown = b""
    while b"forward passes" not in shown:
        shown += os.read(screen, 4096)
    text = process.communicate()[0].decode()
    os.close(screen)
    assert all(part in shown.decode() for part in ("[red]", "░"))
    assert (text[:5], "░" in text) == ("[red]", False)
