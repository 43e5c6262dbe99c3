"""The CONTA loop, its random walk, its scores and its estimator."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import jaccard_score
from torch import nn

from causalnb import ContextSegmenter, InputError, mean_iou, random_walk
from causalnb.core.devices import seeded
from causalnb.core.models import load_model
from causalnb.vision import segmentation as conta
from causalnb.vision.mask_inputs import read_labels
from causalnb.vision.mask_scores import class_iou, iou_by_image
from causalnb.vision.mask_task import Task, choose_threshold, encode_pictures


def noise(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def dense_walk(seeds, boundary, radius, power, steps):
    cells = list(itertools.product(*map(range, boundary.shape)))
    affinity = np.eye(len(cells))
    for (u, a), (v, b) in itertools.permutations(enumerate(cells), 2):
        if (length := math.dist(a, b)) < radius:
            on_line = [
                boundary[y, x]
                for y in range(min(a[0], b[0]), max(a[0], b[0]) + 1)
                for x in range(min(a[1], b[1]), max(a[1], b[1]) + 1)
                if abs((y - a[0]) * (b[1] - a[1]) - (x - a[1]) * (b[0] - a[0])) / length < 1
            ]
            affinity[u, v] = (1 - max(on_line)) ** power
    matrix = np.linalg.matrix_power(affinity / affinity.sum(0), steps)
    return ((seeds * (1 - boundary)).reshape(len(seeds), -1) @ matrix).reshape(seeds.shape)


@pytest.mark.parametrize(
    "shape, radius, power, steps",
    [((7, 9), 2, 10, 32), ((9, 6), 5, 10, 256), ((1, 5), 3, 2, 3), ((2, 2), 5, 1, 0)],
)
def test_the_sparse_walk_equals_the_dense_one(shape, radius, power, steps):
    seeds, boundaries = noise(3, 2, *shape) - 0.2, noise(3, *shape, seed=1) ** 4
    seeds[1, 0] = 0
    before = seeds.clone()
    walked = random_walk(seeds, boundaries, radius=radius, power=power, steps=steps)
    for got, *image in zip(walked, seeds.numpy(), boundaries.numpy(), strict=True):
        np.testing.assert_allclose(got, dense_walk(*image, radius, power, steps), atol=1e-8)
    assert torch.equal(seeds, before)


def test_columns_of_the_transition_matrix_sum_to_one():
    boundaries = noise(80, 32, 32) / 2  # more than one group
    walked = random_walk(1 / (1 - boundaries[:, None]), boundaries, radius=3)
    torch.testing.assert_close(walked, torch.ones_like(walked))


@pytest.mark.parametrize("radius", [2, 5])
def test_nothing_crosses_a_closed_diagonal_wall(radius):
    reach = (torch.arange(15) - 7).abs()
    distance = reach[:, None] + reach
    seeds = (distance == 0).float()[None, None]
    walked = random_walk(seeds, (distance == 5).float()[None], radius=radius, steps=100)[0, 0]
    assert (walked[distance >= 5] == 0).all() and (walked[distance < 5] > 0).all()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"boundaries": torch.zeros(1, 4, 5)}, "shape"),
        ({"boundaries": torch.full((1, 4, 4), 1.5)}, "between 0 and 1"),
        ({"seeds": torch.full((1, 1, 4, 4), torch.nan)}, "NaN"),
        ({"seeds": np.ones((1, 1, 4, 4))}, "tensors"),
        ({"radius": 1}, "radius"),
        ({"power": 0}, "power"),
    ],
)
def test_the_walk_refuses_bad_input(change, message):
    good = {"seeds": torch.ones(1, 1, 4, 4), "boundaries": torch.zeros(1, 4, 4)}
    with pytest.raises(InputError, match=message):
        random_walk(**good | change)


def test_expansion_keeps_an_even_map_even():
    expanded = conta.expand(torch.full((1, 1, 8, 8), 0.3), 0.9 * noise(1, 8, 8).float())
    torch.testing.assert_close(expanded, torch.ones_like(expanded))


def test_miou_equals_scikit_learn_s_on_masks_of_many_sizes():
    random = np.random.default_rng(0)
    true = [random.choice([0, 0, 0, 1, 4, 255], shape) for shape in [(5, 9), (30, 2), (1, 1)]]
    guess = [random.choice([0, 0, 1, 4, 7], mask.shape) for mask in true]
    a, b = (np.concatenate([mask.ravel() for mask in masks]) for masks in (true, guess))
    expected = jaccard_score(a[a != 255], b[a != 255], average=None)
    assert class_iou(guess, true) == pytest.approx(dict(zip([0, 1, 4, 7], expected, strict=True)))
    assert mean_iou(map(torch.tensor, guess), true) == pytest.approx(expected.mean())
    assert iou_by_image(guess, true).mean() == pytest.approx(expected.mean())


def test_values_by_image_give_the_jackknife_s_standard_error():
    random = np.random.default_rng(0)
    true = random.integers(3, size=(60, 6, 6))
    guess = np.where(random.random(true.shape) < random.random((60, 1, 1)), true, 0)
    left_out = [mean_iou(np.delete(guess, i, 0), np.delete(true, i, 0)) for i in range(60)]
    error = iou_by_image(guess, true).std(ddof=1) / 60**0.5
    assert error == pytest.approx(np.std(left_out) * 59**0.5, rel=0.03)


@pytest.mark.parametrize(
    "true, message",
    [
        ([], "1 predicted masks and 0"),
        ([np.zeros((2, 3), int)], "Mask 0 has shape"),
        ([np.zeros((2, 2))], "whole numbers"),
        ([np.full((2, 2), -1)], "0 to 254"),
        ([np.full((2, 2), 255)], "nothing to score"),
        ([255 * np.eye(2, dtype=int)], "only 0 and 255"),
    ],
)
def test_miou_refuses_bad_masks(true, message):
    with pytest.raises(InputError, match=message):
        mean_iou([np.zeros((2, 2), int)], true)


def test_the_context_map_follows_its_equation_and_bounds():
    templates, given = noise(5, 8, 8).float(), noise(200, 1, 8, 8, seed=1).float()
    with seeded(0):
        layer = conta.ContextMap(templates).requires_grad_(False)
    dictionary, entries = layer.dictionary, templates.flatten(1) / templates.max()
    dictionary.query.weight *= 30
    scores = given.flatten(1) @ dictionary.query.weight.T @ dictionary.key.weight @ entries.T
    maps = layer(given).flatten(1) / 5  # the paper's M, before it is made louder
    torch.testing.assert_close(maps, (scores / 8).softmax(1) @ entries / 5)
    assert 0 <= maps.min() <= maps.max() <= 1 / 5
    assert torch.linalg.matrix_rank(maps, rtol=1e-5) == 5
    dictionary.query.weight.zero_()
    torch.testing.assert_close(layer(given).flatten(1) / 5, entries.sum(0).expand(200, -1) / 25)


def test_attention_sums_to_one():
    maps = conta.ContextMap(torch.ones(3, 8, 8))(noise(4, 1, 8, 8).float())
    torch.testing.assert_close(maps, torch.ones_like(maps))


def test_the_confounder_set_averages_over_the_images_of_each_class():
    masks = torch.zeros(3, 16, 16, dtype=torch.uint8)
    masks[0, :8], masks[1, :, :8], masks[2] = 1, 1, 1  # the third is not labelled with class 1
    entries = conta.confounder_set(masks, torch.tensor([[1.0, 0], [1, 0], [0, 1]]))
    assert entries[0, ::4, ::4].tolist() == [[1, 0.5], [0.5, 0]] and not entries[1].any()


def test_mean_evidence_is_the_logit_of_the_pooled_features():
    classifier = conta.MapClassifier(6, 3, nn.Identity())
    features, context = noise(2, 8, 8, 6).float(), noise(2, 1, 8, 8).float()
    joined = torch.cat([features, context[:, 0, ..., None]], -1)
    weight = torch.cat([classifier.from_image.weight, classifier.from_map.weight], 1)
    pooled = (joined @ weight.T + classifier.from_image.bias).relu().mean((1, 2))
    evidence = classifier(features, context)
    torch.testing.assert_close(evidence.mean((2, 3)), classifier.weights(pooled))


def test_offsets_are_smoothed_log_odds_within_strata():
    offsets = conta.stratum_offsets(
        torch.tensor([[1.0], [1], [0], [0]]), torch.tensor([0, 0, 0, 1])
    )
    np.testing.assert_allclose(offsets[:, 0], np.log([2.5 / 1.5] * 3 + [0.5 / 1.5]), rtol=1e-5)


def squares(count, seed):
    """Red and blue squares on grey, with their labels and masks."""
    random = np.random.default_rng(seed)
    masks = np.zeros((count, 48, 48), np.uint8)
    for mask, (label, side) in itertools.product(masks, [(1, 0), (2, 24)]):
        if random.random() < 0.5:
            top = random.integers(28)
            mask[top : top + 20, side + 2 : side + 22] = label
    images = np.array([[128, 128, 128], [0, 0, 255], [255, 0, 0]], np.uint8)[masks]
    labels = [[["blue", "red"][i - 1] for i in np.unique(mask)[1:]] for mask in masks]
    return images, labels, masks


IMAGES, LABELS, MASKS = squares(32, 0)


def small(**options):
    settings = {"model": "stand-in", "rounds": 1, "pixels": 48, "steps": 30, "device": "cpu"}
    return ContextSegmenter(**settings | options)


@pytest.fixture
def task():
    present = torch.tensor(read_labels(LABELS, 32)[1]).float()
    return Task(encode_pictures(IMAGES, "stand-in", "cpu"), present, steps=12)


def test_absent_classes_never_appear_in_pseudo_masks(task):
    masks, _ = conta.pseudo_masks(task, noise(32, 2, 6, 6).float())
    for mask, labels in zip(masks, MASKS, strict=True):
        assert set(mask.unique().tolist()) <= set(np.unique(labels))
    assert masks.any()


def test_a_map_of_zeros_repeats_round_0_and_attention_is_trained(task):
    first = conta.one_round(task)
    zero = conta.Context(nn.Identity(), torch.zeros(32, 1, 8, 8))
    assert torch.equal(conta.context_loop(task, first, 1, lambda *_: zero)[1].masks, first.masks)
    context = conta.conta_context(torch.tensor(MASKS), task.present)
    before = context.layer.dictionary.query.weight.clone()
    assert not torch.equal(conta.fit_evidence(task, context), conta.fit_evidence(task))
    assert (context.layer.dictionary.query.weight * before < 0).any()  # decay flips no sign


def test_the_threshold_is_chosen_on_the_drawn_masks(task):
    strength, winner = noise(32, 12, 12), torch.ones(32, 12, 12, dtype=torch.uint8)
    drawn = {row: (strength[row] > 0.3).byte() for row in (3, 9)}
    assert choose_threshold(task._replace(drawn=drawn), strength, winner) == 0.3


def test_it_finds_objects_at_each_image_s_own_size_and_saves(tmp_path):
    fitted = small(steps=100, pixels=96).fit(IMAGES, LABELS)
    images, _, masks = squares(12, 1)
    assert list(fitted.classes_) == ["blue", "red"]
    assert fitted.pseudo_masks_.shape == (2, 32, 24, 24)
    assert fitted.score(images, masks) > 0.7
    row = np.argmax([len(np.unique(mask)) for mask in masks])
    wide, stretched = (array[row].repeat(3, 1) for array in (images, fitted.predict(images)))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(wide)).save(turned := tmp_path / "turned.png", exif=exif)
    sources = [wide, turned, Image.fromarray(wide).convert("RGBA"), wide[:7, :1, 0]]
    predicted = fitted.predict(sources)
    assert [mask.shape for mask in predicted] == [(48, 144)] * 3 + [(7, 1)]
    assert all(np.array_equal(mask, predicted[0]) for mask in predicted[1:3])
    assert mean_iou(predicted[:1], [stretched]) > 0.85
    loaded = ContextSegmenter.load(fitted.save(tmp_path / "saved"), "cpu")
    assert all(map(np.array_equal, loaded.predict(sources), predicted))
    assert [text.get_text() for text in loaded.plot([wide]).legends[0].texts] == ["blue", "red"]


def test_fitting_repeats_and_changes_nothing():
    pair = tuple(load_model("stand-in", "image", "cpu"))
    weights = {name: value.clone() for name, value in pair[0].state_dict().items()}
    images, state = IMAGES.copy(), torch.get_rng_state()
    options = {"strata": ["a", "b"] * 16, "masks": {0: MASKS[0], 5: MASKS[5]}}
    one = small(model=pair, steps=8).fit(images, LABELS, **options)
    other = clone(one).fit(images, pd.Series(LABELS, index=range(32, 0, -1)), **options)
    assert np.array_equal(one.pseudo_masks_, other.pseudo_masks_)
    assert np.array_equal(one.predict(images), other.predict(images))
    assert np.array_equal(images, IMAGES) and torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(value, weights[name]) for name, value in pair[0].state_dict().items())


def test_strata_keep_the_evidence_off_the_scenery(task):
    random = np.random.default_rng(0)
    sea = np.arange(400) % 2
    boat = random.random(400) < np.where(sea, 0.9, 0.1)
    features = random.normal(size=(400, 4, 4, 2))
    features[..., 0] += 2 * sea[:, None, None] - 1
    features[:, 0, 0, 1] += 3 * boat
    pictures = task.pictures._replace(features=torch.tensor(features).float())
    plain = Task(pictures, torch.tensor(boat)[:, None].float(), steps=100)
    adjusted = plain._replace(offsets=conta.stratum_offsets(plain.present, torch.tensor(sea)))
    scenery = [conta.fit_evidence(each)[:, 0, 1:] for each in (plain, adjusted)]
    before, after = (maps[sea == 1].mean() - maps[sea == 0].mean() for maps in scenery)
    assert before > 3 and abs(after) < 1


@pytest.mark.parametrize(
    "labels, classes",
    [
        ([["cat", "cat"], {"dog", "cat"}, ()], ["cat", "dog"]),
        ([10, np.array([10, 30]), []], [10, 30]),
        (["x", ["x", "犬"], []], ["x", "犬"]),
        ([[7], [7, "a"], []], [7, "a"]),
        ([cell.split(",") for cell in ("cat", "cat,dog", "")], ["cat", "dog"]),
        ([[1, 0], [1, 1], [0, 0]], [0, 1]),
        (torch.tensor([[1.0, 0], [1, 1], [0, 0]]), [0, 1]),
        (pd.DataFrame({"z": [True, True, False], "a": [0, 1, 0]}), ["z", "a"]),
    ],
)
def test_labels_of_any_form(labels, classes):
    found, present = read_labels(labels, 3)
    assert found == classes and present.tolist() == [[1, 0], [1, 1], [0, 0]]


def test_true_and_false_mark_one_class():
    for labels in ([True, False, True], np.array([1, 0, 1]) > 0, pd.DataFrame({"a": [1, 0, 1]})):
        assert read_labels(labels, 3)[1].tolist() == [[1], [0], [1]]


@pytest.mark.parametrize(
    "change, message",
    [
        ({"labels": LABELS[1:]}, "32 images, and labels for 31"),
        ({"labels": [None, *LABELS[1:]]}, "Image 0 has the labels None"),
        ({"labels": [[]] * 32}, "0 classes"),
        ({"labels": [0, 1] * 16}, "could be two classes"),
        ({"labels": [[*row, "sky"] for row in LABELS]}, "'sky': in every image"),
        ({"labels": pd.DataFrame({"a": [0, 1] * 16, "b": 0})}, "'b': in no image"),
        ({"labels": pd.DataFrame({"a": [0, 2] * 16})}, "0s and 1s"),
        ({"labels": pd.DataFrame({"a": [0, 1] * 16, "b": [1, ""] * 16})}, "0s and 1s"),
        ({"strata": range(32)}, "32 strata"),
        ({"strata": ["red" in row for row in LABELS]}, "^'red': no stratum"),
        ({"masks": {0: MASKS[0, :20]}}, "Mask 0 has shape .20, 48"),
        ({"masks": dict(enumerate(255 * (MASKS > 0)))}, "outline no object"),
        ({"masks": {LABELS.index([]): 0 * MASKS[0]}}, "outline no object"),
        ({"strata": [np.nan] * 32}, "Image 0 has the stratum"),
        ({"masks": list(MASKS)}, "position"),
        ({"masks": {32: MASKS[0]}}, "key 32"),
        ({"masks": {0: MASKS[0] + 9}}, "Mask 0 holds 9"),
        ({"images": [*IMAGES[1:], "missing.png"]}, "image 31 .missing.png"),
    ],
)
def test_fit_refuses_bad_input(change, message):
    with pytest.raises(InputError, match=message):
        small().fit(**{"images": IMAGES, "labels": LABELS} | change)


@pytest.mark.parametrize(
    "name, value", [("rounds", -1), ("threshold", 1), ("stage", 9), ("pixels", 8)]
)
def test_bad_settings_are_named(name, value):
    with pytest.raises(InputError, match=name):
        small(**{name: value}).fit(IMAGES, LABELS)


def test_predicting_needs_a_fit():
    with pytest.raises(NotFittedError):
        small().predict(IMAGES)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu():
    seeds, boundaries = noise(3, 2, 9, 9), noise(3, 9, 9) ** 4
    walked = random_walk(seeds.cuda(), boundaries.cuda())
    torch.testing.assert_close(walked.cpu(), random_walk(seeds, boundaries))
    options = {"strata": [0, 1] * 16, "masks": dict(enumerate(MASKS[:8]))}
    cpu, cuda = (small(device=d, steps=100).fit(IMAGES, LABELS, **options) for d in ("cpu", "cuda"))
    assert mean_iou(cuda.predict(IMAGES), cpu.predict(IMAGES)) > 0.85


def test_black_and_white_predictions_are_refused():
    true = np.eye(4, dtype=np.uint8)
    with pytest.raises(InputError, match="predicted masks hold only 0 and 255"):
        mean_iou([255 * true], [true])


@pytest.mark.parametrize("joined", ["a, b", "b|a", "['a', 'b']", "[]"])
def test_labels_that_a_csv_file_made_into_one_text_are_refused(joined):
    with pytest.raises(InputError, match="list written as text"):
        read_labels(["a", "b", joined], 3)
    assert read_labels(["tench, Tinca tinca", "b"], 2)[0] == ["b", "tench, Tinca tinca"]


@pytest.mark.parametrize(
    ("scale", "radius", "cause"), [(3e38, 2, "too large"), (1, 999, "at most")]
)
def test_a_walk_past_the_limits_is_refused(scale, radius, cause):
    with pytest.raises(InputError, match=cause):
        random_walk(torch.full((1, 1, 2, 2), scale), torch.zeros(1, 2, 2), radius=radius)
