"""Continuous batching on the static cache, against each sequence decoded by itself."""

import dataclasses
import gc
import itertools
import random

import numpy as np
import pytest
import torch

from staticfire.config.errors import RunError
from staticfire.config.workspace import Workspace
from staticfire.data.tokenizer import SpecialIds
from staticfire.models.base import find_base
from staticfire.models.causal.model import CausalModel
from staticfire.models.causal.scorer import Scorer
from staticfire.models.decoding import batcher as batching
from staticfire.models.decoding import network
from staticfire.models.decoding.batcher import restarted
from staticfire.models.decoding.flags import DecodingFlags
from staticfire.models.decoding.pace import Pace
from staticfire.models.decoding.packing import PackedLinear, packed
from staticfire.models.decoding.sampler import Sampler
from staticfire.models.hybrid.llama_family import shape_of
from staticfire.models.hybrid.model import HybridModel
from staticfire.models.hybrid.task import started_from
from tests.bases import VOCAB_SIZE, random_model

SETTINGS = [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.6, "temperature": 1.3}, {"top_k": 9, "top_p": 0.5}]
# Whether the static cache can hold it.
FAMILIES = {
    "llama": ({}, True),
    "qwen2": ({}, True),
    "gpt2": ({}, True),
    "granite": ({"logits_scaling": 4.0}, True),
    "mistral": ({"sliding_window": 4}, True),
    "gemma3_text": ({"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}, True),
    "gemma2": ({"head_dim": 8}, False),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False),
    "bloom": ({}, False),
    "mamba": ({"state_size": 4}, False),
}


@pytest.fixture(scope="module")
def base(bases):
    return find_base(str(bases()), Workspace())


def causal(base, family="llama", context=160, device="cpu", **changes):
    return CausalModel(Scorer(random_model(family, **changes).to(device), context), base.vocabulary, True, 160, context)


def hybrid(base, device="cpu", **changes):
    shape, special = dataclasses.replace(shape_of(base), **changes), base.vocabulary.special
    transformer = started_from(base, shape, None, 0).to(device)
    return HybridModel(transformer, base.vocabulary.tokenizer, SpecialIds(**dataclasses.asdict(special)))


def requests(count, most=12, seed=0):
    """Of several lengths and settings. Some begin alike, and one is a single token."""
    generator = random.Random(seed)
    prompts = [[1, *generator.choices(range(3, 300), k=generator.randint(2, 14))] for _ in range(count - 1)] + [[1]]
    prompts[2] = prompts[0] + prompts[2]
    return [
        (prompt, DecodingFlags(max_new_tokens=generator.randint(1, most), seed=at, **SETTINGS[at % len(SETTINGS)]))
        for at, prompt in enumerate(prompts)
    ]


def together(model, asked, slots=3):
    batcher = model.batcher(slots)
    streams = [batcher.add(*each) for each in asked]
    batcher.finish_all()
    return [stream.ids for stream in streams]


def uncached(model, context, flags):
    """The reference, which reads the whole text again for each token."""
    sampler, text, new = Sampler(flags, model.vocabulary.unspeakable()), context, []
    limit = model.longest_context(flags)[0]
    while len(new) < flags.max_new_tokens and not model.vocabulary.stop_ids.intersection(new):
        text = restarted(context, new, limit) if len(text) > limit else text
        new.append(sampler.draw(sampler.distribution(model.causal_logits(text, 1)[0])))
        text = [*text, new[-1]]
    return new


def alone(model, asked):
    return [uncached(model, *each) if each[1].mode == "ar" else model.continuation(*each)[0] for each in asked]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_gives_each_prompt_its_own_text(base, family, capsys):
    changes, fits = FAMILIES[family]
    model, asked = causal(base, family, **changes), requests(6)
    assert together(model, asked) == alone(model, asked)
    assert bool(model.prepared_network) == fits
    assert ("transformers' own cache" in capsys.readouterr().err) != fits


@pytest.mark.parametrize("family", ["gemma2", "mamba"])
def test_a_cohort_goes_on_past_its_context_and_reads_equal_prompts_once(base, family):
    model, rows = causal(base, family, context=16, **FAMILIES[family][0]), []
    asked = [([1, 5, 6], DecodingFlags(max_new_tokens=20, seed=seed)) for seed in range(3)]
    expected = alone(model, asked)
    assert (model.prepared_network, model.may_pad) == (None, family == "gemma2")
    model.scorer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: rows.append(len(ids[0])))
    assert (together(model, asked), rows[:2]) == (expected, [1, 3])


@pytest.mark.parametrize("seed", range(4))
def test_long_prompts_full_contexts_and_cancelled_rows_change_no_other_text(base, seed, monkeypatch):
    monkeypatch.setitem(batching._PROMPT_TOKENS, "cpu", 5)
    model, asked, generator = hybrid(base, seq_len=32), requests(9, 40, seed), random.Random(seed)
    batcher, streams, cancelled = model.batcher(4), [], set()
    while len(streams) < len(asked) or batcher.running or batcher.waiting:
        if len(streams) < len(asked) and generator.random() < 0.4:
            streams.append(batcher.add(*asked[len(streams)]))
        if streams and generator.random() < 0.05:
            batcher.cancel(stream := generator.choice(streams))
            cancelled.add(stream)
        batcher.step()
        assert batcher.running <= 4
    for stream, ids in zip(streams, alone(model, asked), strict=True):
        assert stream.ids == (ids[: len(stream.ids)] if stream in cancelled else ids)
        assert stream in cancelled or stream.finish == ("stop" if ids[-1] in model.vocabulary.stop_ids else "length")


def test_diffusion_and_causal_requests_share_a_batcher(base):
    model = hybrid(base, block_size=4)
    asked = [([1, 9, 8], DecodingFlags(mode=mode, max_new_tokens=9)) for mode in ("diffusion", "ar", "speculative")]
    assert together(model, asked) == alone(model, asked)


def test_a_pass_serves_every_row_and_what_was_read_is_not_read_again(base, monkeypatch):
    model, sizes, call = hybrid(base), [], network.HybridNetwork.__call__
    monkeypatch.setattr(network.HybridNetwork, "__call__", lambda own, *x: sizes.append(len(x[0])) or call(own, *x))
    flags, batcher = DecodingFlags(temperature=0, max_new_tokens=3), model.batcher()
    first, *_ = (batcher.add([1, 9 + at, 8, 7], flags) for at in range(5))
    batcher.finish_all()
    assert sizes == [20, 5, 5]
    chat = [*first.context, *first.ids, 11, 12]
    second = batcher.add(chat, flags)
    batcher.finish_all()
    assert (sizes[3], second.ids) == (3, model.continuation(chat, flags)[0])


def test_logits_that_are_not_finite_end_only_their_own_stream(base):
    model, flags = causal(base, tie_word_embeddings=False), DecodingFlags(temperature=0, max_new_tokens=6)
    model.scorer.model.get_input_embeddings().weight.data[77] = torch.nan
    batcher = model.batcher(2)
    bad, *good = (batcher.add(prompt, flags) for prompt in ([1, 5, 6, 77, 8], [1, 9, 9, 9, 9, 9, 9], [1, 4]))
    while batcher.running or batcher.waiting:
        batcher.step()
    assert isinstance(bad.error, RunError)
    assert [stream.ids for stream in good] == alone(model, [(stream.context, flags) for stream in good])


def test_a_batch_that_runs_out_of_memory_goes_on_with_fewer_rows(base, monkeypatch, capsys):
    model, asked, call, most = hybrid(base), requests(7), network.HybridNetwork.__call__, 2

    def within(own, ids, scored, this):
        if sum(span.rows for span in this.spans) > most and this.spans[0].width == 1:
            raise torch.OutOfMemoryError
        return call(own, ids, scored, this)

    monkeypatch.setattr(network.HybridNetwork, "__call__", within)
    assert together(model, asked, 8) == alone(model, asked)
    assert "Out of memory. Going on with" in capsys.readouterr().err
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        together(model, asked, 8)


def test_a_model_that_is_trained_further_is_packed_again(base):
    model, asked = causal(base, hidden_size=256), [([1, 5], DecodingFlags(temperature=0, max_new_tokens=4))]
    before = together(model, asked)
    with torch.no_grad():
        model.scorer.model.model.layers[0].self_attn.o_proj.weight.mul_(-3)
    assert before != together(model, asked) == alone(model, asked)


def test_a_hybrid_model_scores_and_answers_in_batches(base):
    model, pairs = hybrid(base), [([1, 5, 6], [7, 8]), ([1], [9]), ([1, 4, 4, 4, 4], [3, 20, 30])]
    for (context, rest), (nats, _) in zip(pairs, model.likelihoods(pairs), strict=True):
        logits = model.causal_logits((context + rest)[:-1], len(rest)).log_softmax(1)
        assert nats == pytest.approx(float(logits[range(len(rest)), rest].sum()), abs=1e-4)
    prompts, flags = [context for context, _ in pairs], DecodingFlags(temperature=0, max_new_tokens=5)
    first, *others = alone(model, [(prompt, flags) for prompt in prompts])
    assert model.complete(prompts, 5, is_done=lambda place, ids: place == 0 and len(ids) == 2) == [first[:2], *others]


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="packing is for x86")
def test_packing_leaves_the_model_as_it_was_and_gives_its_logits():
    model, ids = random_model("qwen2", hidden_size=256), torch.arange(VOCAB_SIZE)[None, :9]
    copy = packed(model)
    assert isinstance(copy.model.layers[0].self_attn.q_proj, PackedLinear)
    assert not any(
        isinstance(each, PackedLinear) for each in (*model.modules(), *packed(model, lambda size: False).modules())
    )
    with torch.no_grad():
        torch.testing.assert_close(copy(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


def paced(seconds_of, chance, drafting_seconds, passes=1500):
    """Tokens a second on a made-up machine, and the drafts of each pass: None where the drafter was not asked."""
    pace, generator, widths, tokens, spent = Pace(), np.random.default_rng(0), [], 0, 0
    for _ in range(passes):
        width = pace.width(chance ** np.arange(1, 7)[None], drafting_seconds) if pace.drafting else None
        gained = 1 + min(generator.geometric(1 - chance) - 1, width or 0)
        seconds = seconds_of(width or 0) * generator.uniform(0.9, 1.1)
        pace.record(width or 0, seconds, None if width is None else drafting_seconds, [gained])
        widths, tokens, spent = (
            [*widths, width],
            tokens + gained,
            spent + seconds + drafting_seconds * (width is not None),
        )
    return tokens / spent, widths[passes // 2 :]


def test_a_pass_takes_the_drafts_that_pay():
    speed, widths = paced(lambda drafts: 1 + 0.002 * drafts, 0.7, 0.05)
    assert speed > 2.4 and np.median([each or 0 for each in widths]) >= 5
    speed, widths = paced(lambda drafts: 1 + 0.05 * drafts + (drafts > 3), 0.7, 0.05)
    assert speed > 1.9 and np.median([each or 0 for each in widths]) == 3


def test_a_slow_spell_does_not_narrow_the_passes_for_good():
    passes = itertools.count()
    _, widths = paced(lambda drafts: 1 + (next(passes) < 40) * 3 * (drafts > 2), 0.7, 0.05)
    assert np.median([each or 0 for each in widths]) >= 5


@pytest.mark.parametrize(("slope", "drafting_seconds"), [(0.9, 0.1), (0, 2)])
def test_decoding_is_plain_where_drafts_do_not_pay(slope, drafting_seconds):
    speed, widths = paced(lambda drafts: 1 + slope * drafts, 0.4, drafting_seconds, 4000)
    assert speed > 0.93 and widths.count(None) > 0.9 * len(widths)


@pytest.mark.gpu
@pytest.mark.parametrize("build", [causal, hybrid])
def test_on_cuda_passes_are_graphs_and_give_the_cpu_s_text(base, build):
    asked = requests(5, 16)
    batcher = build(base, device="cuda").batcher(3)
    streams = [batcher.add(*each) for each in asked]
    batcher.finish_all()
    assert [stream.ids for stream in streams] == alone(build(base), asked)
    assert batcher._device_state[0]._captured


@pytest.mark.gpu
def test_on_cuda_a_sampled_token_takes_one_launch_and_one_wait(base, simulate):
    card, batcher = simulate("L4"), causal(base, device="cuda", eos_token_id=None).batcher()
    stream = batcher.add([1, 5, 6], DecodingFlags(top_p=0.9, max_new_tokens=12))
    for _ in range(6):
        batcher.step()
    before = card.replays, card.registers.synchronisations, len(card.attention_calls)
    batcher.finish_all()
    assert len(stream.ids) == 12
    assert (card.replays, card.registers.synchronisations, len(card.attention_calls)) == tuple(
        np.add(before, [6, 6, 0])
    )
    assert card.attention_calls[-1][0] == "efficient"


@pytest.mark.gpu
def test_on_cuda_a_model_that_waits_inside_a_pass_runs_without_graphs(base, capsys):
    model, asked = causal(base, device="cuda"), [([1, 5], DecodingFlags(temperature=0, max_new_tokens=8))]
    model.scorer.model.model.norm.register_forward_hook(lambda _, inputs, output: output * bool(output.any()))
    assert together(model, asked) == alone(causal(base), asked)
    assert "without CUDA graphs" in capsys.readouterr().err


def most_at_once(model, asked, slots=None):
    batcher, running = model.batcher(slots), []
    streams = [batcher.add(*each) for each in asked]
    batcher.finish_all(lambda changed: running.append(len(changed)))
    return max(running), [stream.ids for stream in streams]


@pytest.mark.gpu
def test_a_card_takes_as_many_rows_as_its_memory_has_room_for(base, simulate, capsys):
    card, model = simulate("L4"), causal(base, device="cuda", eos_token_id=None)
    asked = [([1, 5 + row], DecodingFlags(temperature=0, max_new_tokens=4)) for row in range(100)]
    on_cpu, expected = most_at_once(causal(base, eos_token_id=None), asked)
    assert (on_cpu, most_at_once(model, asked), most_at_once(model, asked, 8)[0]) == (16, (100, expected), 8)

    gc.collect()
    card.registers.capacity = card.registers.in_use + 10 * 2**20
    rows, texts = most_at_once(model, asked)
    assert (16 < rows < 100, texts, "Out of memory" in capsys.readouterr().err) == (True, expected, False)
