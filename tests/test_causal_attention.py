"""Causal attention, the captioner, the hallucination scores, and the world of outings."""

import itertools
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from torch import nn

from causalnb import (
    Captioner,
    CausalAttention,
    InputError,
    cluster_dictionary,
    frontdoor_sum,
    hallucination_scores,
    with_causal_attention,
)
from causalnb.core.devices import seeded
from causalnb.neural.caption_network import ATTENTIONS, CaptionNetwork, Dictionaries
from causalnb.neural.caption_words import caption_tokens
from causalnb.neural.caption_writing import write_words
from causalnb.worlds.outings import outing_world, written_captions
from causalnb.worlds.scenes import OBJECTS, scene_world


@pytest.fixture(autouse=True)
def fixed_randomness():
    with seeded(0):
        yield


def stirred(module):
    """A new layer ignores its dictionary, and its biases are zero."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def test_the_frontdoor_sum_and_its_nwgm_match_their_definitions():
    mediator, logits = torch.rand(4, 2).softmax(-1), torch.randn(2, 3, 5)
    prior = torch.tensor([0.2, 0.3, 0.5])
    pairs = list(itertools.product(range(2), range(3)))
    exact = sum(mediator[:, m, None] * prior[x] * logits[m, x].softmax(0) for m, x in pairs)
    mean = sum(mediator[:, m, None] * prior[x] * logits[m, x] for m, x in pairs)
    assert torch.allclose(frontdoor_sum(mediator, logits, prior), exact, atol=1e-6)
    assert torch.allclose(frontdoor_sum(mediator, logits, prior, False), mean.softmax(1), atol=1e-6)
    with pytest.raises(InputError, match="sum to 1"):
        frontdoor_sum(2 * mediator, logits, prior)


@pytest.mark.parametrize("source", ["glance", "memory"])
def test_the_frontdoor_sum_recovers_interventions_on_the_world(source):
    world = outing_world(slip=0.1, writes_from=source)
    table = world.distribution("place", "car", "car_noticed", "car_written")
    joint = torch.tensor(table.to_numpy()).view(8, 2, 2)
    prior = joint.sum((1, 2))
    found = frontdoor_sum(joint.sum(2) / prior[:, None], joint.transpose(0, 1).log(), prior)
    truth = [world.do(place=p, car=c).mean("car_written") for p, c, *_ in table.index[::4]]
    assert np.allclose(found[:, 1], truth)


def test_without_slips_two_worlds_with_different_effects_give_the_same_data():
    twins = [outing_world(slip=0, writes_from=source) for source in ("glance", "memory")]
    pd.testing.assert_frame_equal(*(world.sample(300) for world in twins))
    effects = [world.effect("boat", "boat_written") for world in twins]
    assert np.allclose(effects, [0.99 - (0.7 + 3 * 0.01) / 4, 0])


def test_outings_show_the_scene_world_and_captions_list_what_was_written():
    pair = (world.distribution("place", "tent") for world in (outing_world(0.3), scene_world(0.3)))
    assert np.allclose(*pair)
    table = outing_world().sample(50)
    assert "outing" not in table
    named = [[f" {name}" in caption for name in OBJECTS] for caption in written_captions(table)]
    assert (named == table[[f"{name}_written" for name in OBJECTS]].to_numpy(bool)).all()
    with pytest.raises(InputError, match="slip"):
        outing_world(slip=2)


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_layer_is_two_attentions_with_shared_weights(batch_first):
    attention = nn.MultiheadAttention(8, 2, batch_first=batch_first)
    layer = stirred(CausalAttention(attention, torch.randn(6, 8)))
    inner, query, sample = layer.attention, torch.randn(3, 4, 8), torch.randn(3, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [2], [3]])

    def attend(rows, memory):
        projections = zip(inner.in_proj_weight.chunk(3), inner.in_proj_bias.chunk(3), strict=True)
        q, k, v = (
            x @ w.T + b for x, (w, b) in zip([rows, memory, memory], projections, strict=True)
        )
        heads = [(q[:, h] @ k[:, h].T / 2).softmax(1) @ v[:, h] for h in (slice(4), slice(4, 8))]
        return inner.out_proj(torch.cat(heads, 1))

    expected = [
        torch.cat([attend(q, x[~pad]), attend(q, layer.dictionary)], 1) @ layer.merge.T
        for q, x, pad in zip(query, sample, padding, strict=True)
    ]
    turn = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    output, weights = layer(turn(query), turn(sample), turn(sample), key_padding_mask=padding)
    assert torch.allclose(turn(output), torch.stack(expected), atol=1e-5)
    assert weights.shape == (3, 4, 5) and not weights[1, :, 2:].any()
    assert torch.allclose(layer(query[0], sample[0], sample[0])[0], expected[0], atol=1e-5)


def test_the_order_of_the_dictionary_does_not_matter_and_its_contents_do():
    attention, dictionary, query = nn.MultiheadAttention(8, 2), torch.randn(6, 8), torch.randn(4, 8)
    same, shuffled, other = (
        CausalAttention(attention, entries).cross_sample(query)
        for entries in (dictionary, dictionary[torch.randperm(6)], dictionary[:3])
    )
    assert torch.allclose(same, shuffled, atol=1e-6) and not torch.allclose(same, other, atol=1e-2)


@pytest.mark.parametrize("learn", [True, False])
def test_training_moves_a_learned_dictionary_and_nothing_of_the_user_s(learn):
    attention, dictionary, x = nn.MultiheadAttention(8, 2), torch.randn(6, 8), torch.randn(4, 8)
    weights, entries = attention.in_proj_weight.detach().clone(), dictionary.clone()
    layer = CausalAttention(attention, dictionary, learn)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(2):
        layer(x, x, x)[0].square().sum().backward()
        optimizer.step()
    assert torch.equal(layer.dictionary, entries) != learn
    assert torch.equal(dictionary, entries) and torch.equal(attention.in_proj_weight, weights)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_converted_transformer_starts_equal_and_is_not_skipped_at_inference():
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0, batch_first=True).eval()
    source, target = torch.randn(3, 5, 8), torch.randn(3, 4, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [2], [3]])
    options = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    options["tgt_mask"] = model.generate_square_subsequent_mask(4)
    converted = with_causal_attention(model, source, target, **options)
    counts = [sum(isinstance(m, CausalAttention) for m in x.modules()) for x in (model, converted)]
    assert counts == [0, 3] and not any(m.training for m in converted.modules())
    entries = converted.encoder.layers[0].self_attn.dictionary
    assert len(entries) == 10 and torch.cdist(entries, source[~padding]).amin(1).max() < 1e-2
    with torch.no_grad():
        before = converted(source, target, **options)
        assert torch.allclose(before, model(source, target, **options), atol=1e-5)
        fast = stirred(converted)(source, target, **options)
        changed = converted(source, target.index_fill(1, torch.tensor([3]), 9), **options)
    assert torch.allclose(fast, converted.train()(source, target, **options), atol=1e-5)
    assert torch.allclose(fast[:, :3], changed[:, :3], atol=1e-5)  # it still cannot read ahead


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("mask", ["none", "padding", "ahead", "each head"])
def test_an_encoder_layer_reads_its_dictionary_at_inference_under_any_mask(batch_first, mask):
    block = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=batch_first).double().eval()
    x = torch.randn(3, 5, 8).double().transpose(0, int(not batch_first))
    ahead = torch.ones(5, 5, dtype=torch.bool).triu(1)
    options = {
        "padding": {"src_key_padding_mask": ahead[1:4]},
        "ahead": {"src_mask": ahead, "is_causal": True},
        "each head": {"src_mask": ahead.expand(6, 5, 5)},
    }.get(mask, {})
    converted = with_causal_attention(block, x, entries=4, **options)
    with torch.no_grad():
        assert torch.allclose(converted(x, **options), block(x, **options))
        converted.self_attn.merge[:, 8:] = torch.eye(8)
        changed = converted(x, **options)
        assert not torch.allclose(changed, block(x, **options), atol=1e-2)
    assert torch.allclose(changed, converted.train()(x, **options))


class SelfAttention(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x)[0]


def test_a_model_may_read_the_layer_s_sizes_and_keeps_attention_of_its_own_making():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.plain = SelfAttention(8, 2), nn.MultiheadAttention(8, 2)

        def forward(self, x):
            mask = torch.ones(5, 5).triu(1).expand(x.shape[1] * self.plain.num_heads, 5, 5)
            return self.plain(self.own(x), x, x, attn_mask=mask)[0] / self.plain.embed_dim

    model, x = Model(), torch.randn(5, 3, 8)
    converted = with_causal_attention(model, x)
    assert (type(converted.own), type(converted.plain)) == (SelfAttention, CausalAttention)
    assert torch.allclose(converted(x), model(x), atol=1e-6)
    with pytest.raises(InputError, match="not a SelfAttention"):
        CausalAttention(model.own, x[0])


def test_clusters_are_found_and_repeated_vectors_give_fewer_entries():
    points = np.repeat([[0.0, 0], [5, 5], [9, 0]], 40, 0)
    found = cluster_dictionary(points + np.random.default_rng(0).normal(0, 0.1, (120, 2)), 3)
    assert np.allclose(sorted(found.tolist()), points[::40], atol=0.1)
    assert len(cluster_dictionary(points.reshape(10, 12, 2), 50)) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CausalAttention(nn.MultiheadAttention(8, 2), torch.ones(3, 4)), "entries, 8"),
        (lambda: CausalAttention(nn.MultiheadAttention(8, 2), torch.ones(3, 8) / 0), "infinity"),
        (lambda: CausalAttention(nn.MultiheadAttention(8, 2, kdim=4), torch.ones(3, 4)), "match"),
        (lambda: CausalAttention(nn.Linear(8, 8), torch.ones(3, 8)), "Linear"),
        (lambda: with_causal_attention(nn.Linear(8, 8), torch.ones(3, 8)), "none can be replaced"),
        (lambda: cluster_dictionary(torch.ones(3)), "shape"),
        (lambda: cluster_dictionary([["a"], ["b"]]), "must be numbers"),
        (lambda: cluster_dictionary([[1.0], [np.nan]]), "finite"),
    ],
)
def test_bad_layers_and_dictionaries_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


TEXTS = ["A red bus, parked.", "一只猫在睡觉。", "It's José's dog!"]


def toy(rows, seed=0):
    """One to four regions of noise, of which the first also shows the picture's kind."""
    random, kinds = np.random.default_rng(seed), np.arange(rows) % 3
    features = [random.normal(0, 0.2, (random.integers(1, 5), 24)) for _ in kinds]
    for regions, kind in zip(features, kinds, strict=True):
        regions[0, kind::3] += 3
    return features, [TEXTS[kind] for kind in kinds]


def small(model=None, **options):
    return Captioner(model, **{"width": 32, "entries": 8, "steps": 70, "device": "cpu"} | options)


@pytest.fixture(scope="module")
def fitted():
    return small().fit(*toy(96))


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_each_captioner_learns_and_survives_saving(attention, tmp_path):
    captioner, (features, texts) = small(attention=attention).fit(*toy(96)), toy(12, seed=1)
    assert captioner.predict(features) == texts
    loaded = Captioner.load(captioner.save(tmp_path / "model"), "cpu")
    assert loaded.get_params() == captioner.get_params()
    assert loaded.predict(features, temperature=3) == captioner.predict(features, temperature=3)


@pytest.mark.parametrize("attention", ["catt", "plain"])
@pytest.mark.parametrize("channels", [16, 5])  # torch packs its weights if this is the width
def test_each_written_word_is_the_whole_network_s_likeliest(attention, channels):
    known = Dictionaries(torch.randn(4, channels), None, None)
    network = stirred(CaptionNetwork(attention, 6, 16, known)).requires_grad_(False)
    regions, padding = 3 * torch.randn(40, 3, channels), torch.rand(40, 3) < torch.arange(3) / 3
    network.write[1].bias[0] += 0.5
    words = write_words(network, regions, padding, 8, 0, torch.Generator())
    logits = network(regions, padding, nn.functional.pad(words[:, :-1], (1, 0)))[0]
    logits[:, 0, 0] = -torch.inf
    expected = logits.argmax(-1)
    assert torch.equal(words, expected * (expected != 0).cumprod(1))


def test_padding_and_other_pictures_do_not_change_a_picture_s_attention(fitted):
    features, texts = toy(6, seed=2)
    for together, one, text in zip(fitted.attention_maps(features), features, texts, strict=True):
        assert list(together.index) == [token.strip() for token in caption_tokens(text)]
        assert together.shape[1] == len(one) and np.allclose(together.sum(axis=1), 1)
        assert np.allclose(together, fitted.attention_maps([one])[0], atol=1e-5)


def test_fitting_repeats_and_leaves_inputs_and_random_state_alone():
    features, texts = torch.randn(20, 3, 6), TEXTS[:2] * 10
    kept, state = features.clone(), torch.get_rng_state()
    first = small(steps=3, attention="random").fit(features, texts)
    first.predict(features, temperature=1)
    with torch.inference_mode():
        assert first.loss_curve_ == clone(first).fit(features.clone(), texts).loss_curve_
    assert (
        first.loss_curve_
        != clone(first).set_params(random_state=1).fit(features, texts).loss_curve_
    )
    assert torch.equal(features, kept) and torch.equal(state, torch.get_rng_state())


def test_draws_follow_the_frequencies_of_a_picture_s_several_captions():
    captioner = small().fit(np.ones((8, 4)), [["a cat", "a cat", "a cat", "a dog"]] * 8)
    with torch.autocast("cpu"):
        for temperature in (0, 1e-300):
            assert captioner.predict(np.ones((1, 4)), temperature=temperature) == ["a cat"]
    drawn = captioner.predict(np.ones((2000, 4)), temperature=1)
    assert abs(drawn.count("a dog") / 2000 - 0.25) < 0.04


def test_it_captions_image_files_of_any_mode_and_names_an_unreadable_one(tmp_path):
    paths = [tmp_path / f"{name}.png" for name in ("dark", "red", "clear")]
    for path, mode, colour in zip(paths, ["L", "RGB", "RGBA"], [0, "red", 0], strict=True):
        Image.new(mode, (37, 50), colour).save(path)
    captioner = small("stand-in", pixels=32).fit(paths * 4, [path.stem for path in paths] * 4)
    loaded = Captioner.load(captioner.save(tmp_path / "model"), "cpu")
    assert loaded.predict(paths) == ["dark", "red", "clear"]
    paths[1].write_text("not a picture")
    with pytest.raises(InputError, match="red.png"):
        captioner.predict(paths)


@pytest.mark.parametrize(
    ("options", "features", "texts", "message"),
    [
        ({}, np.ones((2, 4)), ["a"], "2 pictures"),
        ({}, np.ones((2, 4)), "ab", "as a list"),
        ({}, np.ones((2, 4)), ["a", np.nan], "Picture 1"),
        ({}, np.ones((2, 4)), ["a", "a " * 300], "limit"),
        ({}, [[1.0], [np.nan]], ["a", "b"], "picture 1 hold NaN"),
        ({}, [[1.0], [1.0, 2.0]], ["a", "b"], "one feature width"),
        ({}, np.ones((2, 8, 8, 3)), ["a", "b"], "name a model"),
        ({}, ["a.png", "b.png"], ["a", "b"], "not numbers"),
        ({"attention": "cat"}, np.ones((1, 4)), ["a"], "Did you mean 'catt'"),
        ({"width": 20}, np.ones((1, 4)), ["a"], "multiple"),
    ],
)
def test_bad_training_input_is_refused(options, features, texts, message):
    with pytest.raises(InputError, match=message):
        small(**options).fit(features, texts)


def test_bad_prediction_input_is_refused(fitted):
    with pytest.raises(NotFittedError):
        small().predict(np.ones((1, 24)))
    with pytest.raises(InputError, match="5 wide, not 24"):
        fitted.predict(np.ones((1, 5)))
    with pytest.raises(InputError, match="temperature"):
        fitted.predict(np.ones((1, 24)), temperature=-1)


def test_chair_matches_a_count_by_hand():
    captions = pd.Series(["A man, his dog, another DOG.", "Two cats and a dog", "Sky"], list("abc"))
    vocabulary = {"person": ["man"], "dog": [], 17: "cat"}
    result = hallucination_scores(captions, [["person"], [17, "dog", "person"], []], vocabulary)
    assert (result.chair_s, result.chair_i, result.recall) == (1 / 3, 2 / 5, 3 / 4)
    assert result.table.loc["a", "phantoms"] == ["dog", "dog"]
    assert np.allclose(result.f1, [2 / 3, 4 / 5, 1])
    assert np.isnan(hallucination_scores(["Sky"], [[]], ["dog"]).chair_i)


@pytest.mark.parametrize(
    ("caption", "named"),
    [
        ("Hot-dogs, and a dog's  bowl", ["hot dog", "dog"]),
        ("a hot dogma, a carpet, she cares, a scar", []),
        ("people with knives, buses and puppies", ["person", "knife", "bus", "puppy"]),
        ("一只熊猫和猫", ["熊猫", "猫"]),
        ("C++ on a car park", ["c++", "car park"]),
        ("a car parked", ["car"]),
        ("a hot\ndog, hot. Dog; a car, park", ["hot dog", "dog", "car"]),
        ("उसका अधिकार, कारीगर और कार।", ["कार"]),
    ],
)
def test_objects_are_whole_words_and_the_longest_phrase_wins(caption, named):
    words = [
        "dog",
        "hot dog",
        "car",
        "car park",
        "person",
        "knife",
        "bus",
        "puppy",
        "猫",
        "熊猫",
        "c++",
        "कार",
    ]
    assert hallucination_scores([caption], [[]], words).table["named"][0] == named


@pytest.mark.parametrize(
    ("captions", "objects", "vocabulary", "message"),
    [
        (["a"], [[], []], ["dog"], "1 captions"),
        (["a"], ["dog"], ["dog"], "list of its objects"),
        ([None], [[]], ["dog"], "Picture 0"),
        (["a"], [["dogg"]], ["dog"], "Did you mean 'dog'"),
        (["a"], [[]], {"dog": "pet", "cat": "pet"}, "names both"),
        (["a"], [[]], [17], "words for 17"),
        (["a"], [[]], [], "empty"),
    ],
)
def test_bad_scoring_input_is_refused(captions, objects, vocabulary, message):
    with pytest.raises(InputError, match=message):
        hallucination_scores(captions, objects, vocabulary)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(fitted, tmp_path):
    layer, x = (
        stirred(CausalAttention(nn.MultiheadAttention(8, 2), torch.randn(6, 8))),
        torch.randn(4, 8),
    )
    on_gpu = deepcopy(layer).cuda()(*[x.cuda()] * 3)[0]
    assert torch.allclose(on_gpu.cpu(), layer(x, x, x)[0], atol=1e-4)
    features, texts = toy(12, seed=1)
    assert Captioner.load(fitted.save(tmp_path / "m"), "cuda").predict(features) == texts
    assert small(attention="both doors", device="cuda").fit(*toy(96)).predict(features) == texts
