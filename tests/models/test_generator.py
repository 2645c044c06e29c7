"""`Generator` against transformers' logits and tokens."""

import dataclasses
import json
import threading

import numpy as np
import pytest

import staged
from staged.errors import ArgumentError, ModelError, PrecisionWarning
from staged.models import Generator, generator, load
from staged.models.sampling import Sampler
from tests.harness import ROOT, TARGETS, mostly_long, on
from tests.models import tiny_checkpoints
from tests.models.text_inputs import SMOLLM2, SMOLLM2_PROMPT
from tests.models.tiny_llamas import CONFIGS, IDS, RECORDED, tensors_of, write

PROMPT = IDS[0].tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(write(tmp_path_factory.mktemp("llama"), "qwen2 sliding"))


@pytest.fixture(scope="module")
def shared(model):
    return Generator(model, capacity=40)


def without_a_cache(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model.apply(model.params, np.int32([tokens]))[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("case", mostly_long(CONFIGS, "qwen3 sliding"))
def test_greedy_tokens_are_transformers(tmp_path, monkeypatch, case):
    monkeypatch.setattr(generator, "_BLOCK", 4)
    model, expected = load(write(tmp_path, case)), np.load(RECORDED)[case].argmax(-1)
    g = Generator(model, capacity=24)
    for ids, following in zip(IDS, expected, strict=True):
        assert [g.generate(ids[:n], 1, reuse=n % 2)[0] for n in range(1, 12)] == list(following)
    assert g.generate(PROMPT, 13) == without_a_cache(model, PROMPT, 13)
    assert g._step.cache_info().misses == 2


@pytest.mark.parametrize("case", mostly_long(["gpt2", "gpt2 untied"]))
def test_gpt2(tmp_path, case):
    g = Generator(load("gpt2", tiny_checkpoints.write(tmp_path, case)))
    expected = np.load(tiny_checkpoints.RECORDED)[f"{case} greedy"].tolist()
    assert g.capacity == 16 and g.generate(tiny_checkpoints.IDS[0, :3], 12) == expected


@on("vulkan", long=["desktop", "mobile", "minimum", "hexagon", "avx2"])
def test_other_targets(model, target):
    assert Generator(model, target, capacity=24).generate(PROMPT, 9) == without_a_cache(
        model, PROMPT, 9
    )


@on(long=["vulkan", "desktop"], opencl=False)
@pytest.mark.parametrize("precision", [None, "float16", "int4"])
@pytest.mark.filterwarnings("ignore:.*relative error")
def test_a_token_is_one_submission(model, device, monkeypatch, target, precision):
    tokens = Generator(model, target, precision, 24).stream(PROMPT, 9)
    next(tokens), next(tokens)
    submit, calls = device.api.QueueSubmit, []
    monkeypatch.setattr(device.api, "QueueSubmit", lambda *a: (calls.append(a), submit(*a))[1])
    assert len(list(tokens)) == len(calls) == 7


@pytest.mark.parametrize("precision", mostly_long(["float16", "bfloat16", "int8"], "float16"))
def test_a_narrow_cache_stays_on_the_device(model, precision):
    g, tokens = Generator(model, precision=precision, capacity=24), list(PROMPT)
    for token in g.generate(PROMPT, 9):
        logits = model.apply(model.params, np.int32([tokens]))[0, -1]
        assert logits.max() - logits[token] <= (0.01 if precision == "float16" else 0.1)
        tokens.append(token)
    assert {(type(x), x.dtype.itemsize) for x in g._cache} == {(staged.DeviceArray, 2)}


@pytest.mark.parametrize("factor", mostly_long([3e4, 1e-7], 3e4))
def test_a_cache_out_of_range_is_widened(tmp_path, factor):
    tensors = tensors_of("llama")
    tensors["model.layers.1.self_attn.v_proj.weight"] *= np.float32(factor)
    tensors["model.layers.1.self_attn.o_proj.weight"] /= np.float32(factor)
    model = load(write(tmp_path, "llama", tensors))
    g = Generator(model, precision=staged.Policy("float16", scopes={"attention": "never"}))
    with pytest.warns(PrecisionWarning) as caught:
        assert g.generate(PROMPT, 5) == without_a_cache(model, PROMPT, 5)
    assert "the cache is now float32" in str(caught[-1].message)


@pytest.mark.long
def test_a_policy_from_calibrate(model):
    sample = staged.freeze(model.params), IDS
    policy = staged.calibrate(model.apply, [sample], precision="int4", tolerance=1e-3)
    assert policy.sites
    assert Generator(model, precision=policy).generate(PROMPT, 5) == without_a_cache(
        model, PROMPT, 5
    )


def test_reuse_reads_only_what_is_new(shared, model, monkeypatch):
    reply, read, lengths = shared.generate(PROMPT, 4), shared._step, []

    def counting(*arguments, **ids):
        lengths.extend([len(ids["block"])] if "block" in ids else [])
        return read(*arguments, **ids)

    monkeypatch.setattr(shared, "_step", counting)
    for prompt, reuse in [
        ([*PROMPT, *reply, 1, 2], True),
        ([*PROMPT[:5], PROMPT[5] + 1, 0], True),
        (PROMPT[:5], True),
        (PROMPT, False),
    ]:
        assert shared.generate(prompt, 3, reuse=reuse) == without_a_cache(model, prompt, 3)
    assert lengths == [3, 2, 1, 11]


def test_streams_and_threads_do_not_disturb_each_other(shared, model):
    expected, found = [without_a_cache(model, ids, 6) for ids in IDS], {}
    in_turn = zip(*(shared.stream(ids, 6) for ids in IDS), strict=True)
    assert np.transpose(list(in_turn)).tolist() == expected
    threads = [
        threading.Thread(target=lambda n=n: found.update({n: list(shared.stream(IDS[n], 6))}))
        for n in range(2)
    ]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    assert [found[0], found[1]] == expected


def test_an_interrupted_call_loses_only_the_cache(shared, monkeypatch):
    expected, read = shared.generate(PROMPT, 5), shared._step

    def interrupted(*arguments, **ids):
        read(*arguments, **ids)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shared, "_step", interrupted)
        shared.generate(PROMPT, 5)
    assert shared.generate(PROMPT, 5) == expected


def test_stop_ids(shared, tmp_path):
    tokens = shared.generate(PROMPT, 12)
    stop = next(token for token in tokens if token != tokens[0])
    assert shared.generate(PROMPT, 12, stop_ids={stop}) == tokens[: tokens.index(stop) + 1]
    assert shared.generate(PROMPT, 0) == []
    model = load(write(tmp_path, "qwen2 sliding", eos_token_id=tokens[0]))
    g = Generator(model, capacity=40)
    g._step = shared._step
    assert g.generate(PROMPT, 12) == tokens[:1] and g.generate(PROMPT, 12, stop_ids=()) == tokens
    (path := tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 7]}))
    assert model.stop_ids() == [0, 7]
    path.write_text(json.dumps({"eos_token_id": "</s>"}))
    with pytest.raises(ModelError, match=r"generation_config\.json, eos_token_id"):
        model.stop_ids()


def test_a_seed_repeats_the_draws(shared):
    first, again, other = (shared.generate(PROMPT, 20, temperature=2, seed=n) for n in (0, 0, 1))
    assert first == again != other
    assert shared.generate(PROMPT, 9, temperature=2, top_k=1) == shared.generate(PROMPT, 9)


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ((1, None, None), [2, 8, 1, 4, 0, 5]),
        ((0.5, None, None), [4, 64, 1, 16, 0, 25]),
        ((1, 2, None), [0, 8, 0, 0, 0, 5]),
        ((1, 100, 0.7), [0, 8, 0, 4, 0, 5]),
        ((1, 3, 0.7), [0, 8, 0, 0, 0, 5]),
        ((1, None, 1e-9), [0, 1, 0, 0, 0, 0]),
        ((1e-320, None, 1), [0, 1, 0, 0, 0, 0]),
    ],
)
def test_the_distribution_of_the_draws(settings, odds):
    pick, logits = Sampler(*settings, seed=0), np.log(np.float32([2, 8, 1, 4, 1e-30, 5]))
    shares = np.bincount([pick(logits) for _ in range(3000)], minlength=6) / 3000
    assert (shares > 0).tolist() == [x > 0 for x in odds]
    np.testing.assert_allclose(shares, np.divide(odds, sum(odds)), atol=0.03)


def test_a_nan_is_no_token():
    with pytest.raises(ModelError, match="the logit nan"):
        Sampler(0, None, None, None)(np.float32([1, np.nan, 2]))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1] * 41, 0), {}, "41 tokens and 0 more do not fit the capacity 40"),
        ((range(1, 10**15), 0), {}, "999999999999999 tokens"),
        (([1] * 30, 11), {}, "30 tokens and 11 more"),
        (([], 1), {}, "one or more"),
        (("hello", 1), {}, "tokenizer.encode"),
        ((IDS, 1), {}, "flat list"),
        (([1.0], 1), {}, "token ids"),
        ((3, 1), {}, "token ids"),
        (([20], 1), {}, "outside 0 to 19"),
        (([-1], 1), {}, "outside 0 to 19"),
        (([1], -1), {}, "max_new_tokens"),
        (([1], 1.5), {}, "max_new_tokens"),
        (([1], 1), {"temperature": np.nan}, "temperature"),
        (([1], 1), {"top_k": 0}, "top_k"),
        (([1], 1), {"top_p": 0}, "top_p"),
        (([1], 1), {"seed": "a"}, "seed"),
        (([1], 1), {"stop_ids": 2}, "stop_ids"),
    ],
)
def test_a_mistake_is_refused_before_the_first_token(shared, arguments, options, message):
    with pytest.raises(ArgumentError, match=f"(?s){message}") as caught:
        shared.stream(*arguments, **options)
    assert "test_generator.py" in str(caught.value)


def test_mistakes_in_making_one(model, tmp_path):
    for wrong in model.params, load("minilm", tiny_checkpoints.write(tmp_path, "minilm")):
        with pytest.raises(ArgumentError, match="needs a language model"):
            Generator(wrong)
    for capacity in 0, 1.5, 2**40:
        with pytest.raises(ArgumentError, match="capacity"):
            Generator(model, capacity=capacity)
    assert (
        Generator(dataclasses.replace(model, params=staged.freeze(model.params))).capacity == 2048
    )


@pytest.mark.long
@pytest.mark.parametrize(("target", "count"), [("cpu", 300), ("vulkan", 6)])
def test_smollm2(target, count):
    expected = np.load(ROOT / "tests/data/smollm2.npz")["greedy"].tolist()
    g, start = Generator(load(SMOLLM2), TARGETS[target]), len(SMOLLM2_PROMPT)
    assert g.generate(SMOLLM2_PROMPT, count, stop_ids=()) == expected[start : start + count]
    assert g.generate(expected[:count], 4, stop_ids=(), reuse=False) == expected[count:][:4]
