"""Counting context, the collider screen, region features and the context network."""

import itertools
import pickle
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import special
from scipy.stats import chi2_contingency
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch.nn import functional

from causalnb import (
    SCM,
    ConfounderDictionary,
    ContextFeatures,
    ContextNetwork,
    InputError,
    OverlapError,
    context_by_neighbour,
    context_by_scene,
    context_losses,
    find_colliders,
    region_features,
)
from causalnb.core.devices import seeded
from causalnb.core.encoding import encode_image_maps
from causalnb.vision import context_counts
from causalnb.vision.context_features import draw_pairs
from causalnb.vision.regions import pool_regions
from causalnb.worlds.lamplight import lamplight_world
from causalnb.worlds.scenes import OBJECTS
from causalnb.worlds.scm import Coin


def table_of(pictures):
    rows = [(image, label) for image, labels in enumerate(pictures) for label in labels]
    return pd.DataFrame(rows, columns=["image", "label"])


def boxes_of(sample, names=OBJECTS):
    image, label = np.nonzero(sample[list(names)].to_numpy())
    return pd.DataFrame({"image": image, "label": np.array(names)[label]})


def random_pictures(seed, count=60):
    random = np.random.default_rng(seed)
    chances = np.arange(9, 0, -1) ** 2 / 285
    return [
        random.choice(list("abcdefghi"), random.integers(1, 7), p=chances) for _ in range(count)
    ]


@pytest.mark.parametrize("least", [1, 3])
@pytest.mark.parametrize("seed", range(3))
def test_the_count_equals_a_loop_over_triples(seed, least):
    pictures = random_pictures(seed)
    found = context_by_neighbour(
        table_of(pictures).sample(frac=1, random_state=0), min_images=least
    )
    n = Counter(t for labels in pictures for t in itertools.permutations(set(labels), 3))
    labels = list(found.see.index)
    prior = {z: sum(v for t, v in n.items() if t[2] == z) / n.total() for z in labels}
    for x in labels:
        trials = {z: sum(n[x, y, z] for y in labels) for z in labels}
        held = {z: sum({x, z} <= set(p) and len(set(p)) > 2 for p in pictures) for z in labels}
        strata = [z for z in labels if z != x and held[z] >= least]
        kept = sum(prior[z] for z in strata)
        assert found.dropped[x] == pytest.approx(1 - kept)
        assert found.do.loc[x].isna().all() == (not strata)
        for y in set(labels) - {x} if strata else []:
            see = sum(n[x, y, z] for z in labels) / sum(trials.values())
            do = sum(n[x, y, z] / trials[z] * prior[z] for z in strata) / kept
            assert [found.see.at[x, y], found.do.at[x, y]] == pytest.approx([see, do])
            assert found.together.at[x, y] == sum({x, y} <= set(p) for p in pictures)


def test_seeing_is_doing_when_the_centre_says_nothing_about_the_stratum():
    symmetric = context_by_neighbour(table_of(itertools.combinations("abcde", 3)))
    pd.testing.assert_frame_equal(symmetric.see, symmetric.do)
    assert np.allclose(symmetric.dropped, 1 / 5)
    pictures = ["xy", "x", "y", "y"] + ["xy", "xy", "y", "w"] * 2  # x is in half of each scene
    balanced = context_by_scene(table_of(pictures), dict(enumerate([0] * 4 + [1] * 8)))
    assert balanced.do.at["x", "y"] == pytest.approx(balanced.see.at["x", "y"]) == 5 / 6


def test_a_common_cause_gives_082_for_seeing_and_a_half_for_doing():
    pictures = ["xy"] + ["x", "y"] * 9 + [""] * 81 + ["xy"] * 81 + ["x", "y"] * 9 + [""]
    found = context_by_scene(table_of(pictures), dict(enumerate([0] * 100 + [1] * 100)))
    assert [found.see.at["x", "y"], found.do.at["x", "y"]] == pytest.approx([0.82, 0.5])
    assert found.dropped["x"] == pytest.approx(0)


def test_a_scene_without_the_centre_is_dropped_however_the_scene_is_given():
    boxes = table_of(["xy", "x", "xy", "y", "y"])
    scenes = {0: "in", 1: "in", 2: "out", 3: "sea", 4: "sea"}
    boxes["place"] = boxes["image"].map(scenes)
    for scene in ["place", boxes["place"], scenes, pd.Series(scenes)[::-1]]:
        found = context_by_scene(boxes, scene)
        assert [found.do.at["x", "y"], found.dropped["x"]] == pytest.approx([2 / 3, 0.4])
    strict = context_by_scene(boxes, "place", min_images=2)
    assert [strict.do.at["x", "y"], strict.dropped["x"]] == pytest.approx([0.5, 0.6])
    with pytest.raises(OverlapError, match="'x'"):
        context_by_scene(boxes, "place", min_images=3).neighbours("x")


def test_a_series_with_a_scene_for_each_box_is_never_read_as_one_for_each_image():
    sample = lamplight_world().sample(300, 0)
    boxes = boxes_of(sample)
    boxes["place"] = boxes["image"].map(sample["place"])
    some = boxes[boxes["label"] != "car"].sample(frac=1, random_state=0)
    pd.testing.assert_frame_equal(
        context_by_scene(some, boxes["place"]).do, context_by_scene(some, "place").do
    )
    for table in (boxes, some):
        with pytest.raises(InputError, match="make it a column"):
            context_by_scene(table, boxes["place"] == "sea")


def test_a_detector_s_tensors_count_by_their_values():
    boxes = table_of([[0, 1, 2], [0, 1], [1, 2, 3], [0, 2, 3]])
    tensors = boxes.assign(label=list(torch.tensor(boxes["label"].to_numpy())))
    pd.testing.assert_frame_equal(context_by_neighbour(tensors).do, context_by_neighbour(boxes).do)
    features, _, groups = couples(6)
    model = ContextFeatures(4, steps=1).fit(features, list(torch.arange(12) % 3), groups)
    assert model.classes_.tolist() == [0, 1, 2]


def test_intervals_cover_the_truth_and_are_as_wide_as_the_estimates_vary():
    world, covered, found = lamplight_world(0.5), [], []
    truth = {y: world.do(tent=1).mean(y) for y in OBJECTS}
    for seed in range(30):
        sample = world.sample(800, seed)
        boxes = boxes_of(sample)
        table = context_by_scene(boxes, sample["place"]).neighbours("tent", 100)
        covered += [row.do_low <= truth[y] <= row.do_high for y, row in table.iterrows()]
        found.append(context_by_neighbour(boxes).neighbours("tent", 100).sort_index())
    assert 0.88 < np.mean(covered) < 0.99
    for name in ["see", "do", "shift"]:
        spread = np.std([table[name] for table in found], 0, ddof=1).mean()
        width = np.mean([table[f"{name}_high"] - table[f"{name}_low"] for table in found])
        assert width == pytest.approx(3.92 * spread, rel=0.25)


@pytest.mark.parametrize("rename", [ord, lambda s: (s, 1), lambda s: s if s < "d" else ord(s)])
def test_labels_and_images_may_be_of_any_type(rename):
    boxes = table_of(random_pictures(0))
    theirs = pd.DataFrame(
        {
            "file": boxes["image"].map("{}.jpg".format).astype("category"),
            7: boxes["label"].map(rename),
        }
    ).set_axis([0] * len(boxes))
    before = theirs.copy()
    found = pickle.loads(pickle.dumps(context_by_neighbour(theirs, image="file", label=7)))
    expected = context_by_neighbour(boxes).neighbours("a", 20)["do"]
    assert np.allclose(found.neighbours(rename("a"), 20)["do"], expected)
    pd.testing.assert_frame_equal(theirs, before)


def test_the_result_shows_users_text_as_text():
    boxes = table_of(random_pictures(0)).replace({"a": "<b>$x^$"})
    found = context_by_neighbour(boxes)
    assert "&lt;b&gt;" in found._repr_html_() and "<b>" not in found._repr_html_()
    axes = found.plot("b", top=3)
    axes.figure.canvas.draw()
    assert len(axes.get_yticklabels()) == 3
    shifts = (found.do - found.see)[found.together >= 10].abs()
    assert abs(found.largest_shifts(1)["shift"][0]) == pytest.approx(shifts.max().max())


BOXES = table_of(["abc", "ab", "bcd"])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: context_by_neighbour(BOXES, label="lable"), "Did you mean 'label'"),
        (lambda: context_by_neighbour(BOXES[:0]), "at least one"),
        (lambda: context_by_neighbour([("a", 1)]), "DataFrame"),
        (lambda: context_by_neighbour(BOXES.replace({"d": None})), "missing in rows 7"),
        (lambda: context_by_neighbour(BOXES.assign(label=[["a"]] * 8)), "single string or number"),
        (lambda: context_by_neighbour(BOXES[["image", "label", "label"]]), "Several columns"),
        (lambda: context_by_neighbour(table_of(["ab", "aab"])), "three kinds"),
        (lambda: context_by_neighbour(table_of([range(5001)])), "limit is 5,000"),
        (lambda: context_by_neighbour(BOXES, min_images=0), "min_images"),
        (lambda: context_by_neighbour(BOXES).neighbours("z"), "Unknown label"),
        (lambda: context_by_scene(BOXES, "label"), "more than one scene"),
        (lambda: context_by_scene(BOXES, {0: "in", 1: "in"}), "Images 2 have no scene"),
        (lambda: context_by_scene(BOXES, {0: "in", 1: None, 2: "in"}), "Images 1 have no scene"),
        (lambda: context_by_scene(BOXES, ["in", "out"]), "Series or dict"),
        (lambda: find_colliders(BOXES, images=2), "at least 3"),
        (lambda: find_colliders(BOXES, alpha=5), "alpha"),
        (lambda: lamplight_world(habit=2), "habit"),
    ],
)
def test_a_bad_table_is_refused_by_name(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_too_many_pairs_are_refused(monkeypatch):
    monkeypatch.setattr(context_counts, "MAX_PAIRS", 13)
    with pytest.raises(InputError, match="14 pairs"):
        context_by_neighbour(BOXES)


@pytest.mark.parametrize("seed", range(3))
def test_a_collider_is_flagged_with_its_gain_in_information(seed):
    world = SCM(x=Coin(0.4), y=Coin(0.2), w=Coin(), z=Coin(lambda x, y: 0.1 + 0.8 * (x | y)))
    sample = world.sample(3000, seed)
    found = find_colliders(boxes_of(sample, list("xywz")), images=3000)
    assert found.to_numpy()[:, :3].tolist() == [["x", "y", "z"]]

    def g(part):
        table = pd.crosstab(part["x"], part["y"])
        return chi2_contingency(table, correction=False, lambda_="log-likelihood").statistic

    gain = sum(g(part) for _, part in sample.groupby("z")) - g(sample)
    assert found["gain"][0] == pytest.approx(gain / (2 * 3000 * np.log(2)))


@pytest.mark.parametrize("seed", range(3))
def test_forks_chains_and_shared_places_are_not_flagged(seed):
    follows = Coin(lambda z: 0.1 + 0.7 * z)
    fork = SCM(z=Coin(), x=follows, y=follows)
    chain = SCM(x=Coin(), z=Coin(lambda x: 0.1 + 0.7 * x), y=follows)
    for world, names in [
        (fork, list("xyz")),
        (chain, list("xyz")),
        (lamplight_world(habit=0), OBJECTS),
    ]:
        assert find_colliders(boxes_of(world.sample(5000, seed), names), images=5000).empty


def test_pooling_is_the_limit_of_sampling_the_interpolated_map():
    feature_map = np.random.default_rng(0).normal(size=(3, 5, 7)).astype(np.float32)
    corners = np.array(
        [[0, 0, 1, 1], [0.1, 0.3, 0.45, 0.9], [0.98, 0, 1, 0.05], [0.4, 0.5, 0.4, 0.5]]
    )
    steps = (torch.arange(200) + 0.5) / 200
    for (left, top, right, bottom), pooled in zip(
        corners, pool_regions(feature_map, corners, 2), strict=True
    ):
        points = torch.meshgrid(
            left + steps * (right - left), top + steps * (bottom - top), indexing="xy"
        )
        grid = 2 * torch.stack(points, -1)[None] - 1
        samples = functional.grid_sample(
            torch.tensor(feature_map)[None], grid, padding_mode="border", align_corners=False
        )
        assert np.allclose(pooled, functional.avg_pool2d(samples, 100)[0], atol=2e-3)


PICTURES = list(np.random.default_rng(0).integers(256, size=(2, 40, 60, 3), dtype=np.uint8))
CORNERS = ["left", "top", "right", "bottom"]
REGIONS = pd.DataFrame(
    [(1, -5, 0, 70, 40), (0, 30, 0, 60, 20), (1, 6, 4, 30, 40)], columns=["image", *CORNERS]
)


def features_of(images, boxes=REGIONS, device="cpu"):
    return region_features(images, boxes, "stand-in", pixels=32, stage=1, device=device)


def test_regions_come_back_in_the_table_s_order_from_any_source(tmp_path):
    found = features_of(PICTURES)
    maps = encode_image_maps(PICTURES, "stand-in", "cpu", 32, 1)
    assert np.allclose(found[0], maps[1].mean((1, 2)), atol=1e-5)
    assert np.allclose(
        found[1], pool_regions(maps[0], np.array([[0.5, 0, 1, 0.5]])).ravel(), atol=1e-5
    )
    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    Image.fromarray(np.rot90(PICTURES[0])).save(tmp_path / "0.png", exif=exif)
    Image.fromarray(PICTURES[1]).convert("RGBA").save(tmp_path / "1.png")
    named = REGIONS.assign(image=REGIONS["image"].map("{}.png".format))
    files = {path.name: path for path in tmp_path.glob("*.png")}
    for source in [tmp_path, str(tmp_path), files, pd.Series(files)]:
        assert np.array_equal(features_of(source, named), found)
    assert features_of([picture[..., 0] for picture in PICTURES]).shape == found.shape


def test_regions_keep_their_images_across_batches():
    boxes = pd.concat([REGIONS[1:2]] * 258).assign(image=range(258))
    found = features_of([PICTURES[0]] * 257 + [PICTURES[1]], boxes)
    assert np.allclose(found[256], found[0], atol=0.05)
    assert np.allclose(found[257], features_of(PICTURES[::-1])[1], atol=0.05)
    assert not np.allclose(found[257], found[0], atol=0.05)


@pytest.mark.parametrize(
    "images, boxes, message",
    [
        (PICTURES[:1], REGIONS, "images 1. Each must be a position"),
        ({0: PICTURES[0], 1: b"not a picture"}, REGIONS, "Cannot read image 1"),
        ("no-such-folder", REGIONS, "not a folder"),
        (PICTURES, REGIONS.assign(right=10), "rows 1 end before"),
        (PICTURES, REGIONS.assign(top=[0, None, "x"]), "finite number in rows 1, 2"),
        (PICTURES, REGIONS.assign(left=0.1, top=0.1, right=0.5, bottom=1.0), "shares"),
        (PICTURES, REGIONS.assign(top=[0, 0, 50], bottom=55), "rows 2 lie outside image 1"),
        (PICTURES, REGIONS.drop(columns="top"), "Unknown column 'top'"),
    ],
)
def test_bad_regions_are_refused_by_name(images, boxes, message):
    with pytest.raises(InputError, match=message):
        features_of(images, boxes)


def network_with(query="neighbour", prior=(0.4, 0.3, 0.2, 0.1), order=range(4)):
    with seeded(0):
        entries, order = 3 * torch.randn(4, 6), list(order)
        dictionary = ConfounderDictionary(entries[order], torch.tensor(prior)[order], 16)
        return ContextNetwork(6, 4, dictionary, 16, query), 3 * torch.randn(5, 6)


def test_a_uniform_prior_divides_ordinary_attention_by_the_number_of_entries():
    network, regions = network_with(prior=[0.25] * 4)
    x, layer = network(regions), network.dictionary
    attended = functional.scaled_dot_product_attention(
        layer.query(x), layer.key(layer.entries), layer.entries
    )
    expected = network.from_centre(x[0]) + network.from_confounder(attended / 4)
    assert torch.allclose(network.context_logits(x[0], x), expected, atol=1e-5)


def test_the_order_of_the_dictionary_does_not_matter():
    (first, regions), (second, _) = network_with(), network_with(order=[2, 0, 3, 1])
    x = first(regions)
    assert torch.allclose(
        first.context_logits(x[:, None], x), second.context_logits(x[:, None], x), atol=1e-6
    )


def test_only_the_published_query_leaks():
    for query in ["neighbour", "centre"]:
        network, regions = network_with(query)
        x = network(regions).detach().requires_grad_()
        logits = network.context_logits(x[:, None], x).expand(5, 5, 4)
        assert torch.allclose(logits[0] - logits[1], logits[0, 0] - logits[1, 0], atol=1e-5)
        assert torch.autograd.grad(logits[0, 2, 1], x)[0][2].any() == (query == "neighbour")
    with pytest.raises(InputError, match="neighbours too"):
        network_with()[0].context_logits(x)


@pytest.mark.parametrize("query", ["neighbour", "centre"])
def test_the_losses_equal_a_loop_over_distinct_pairs(query):
    network, regions = network_with(query)
    labels, x = torch.tensor([0, 3, 3, 1, 2]), network(regions)
    others = ~torch.eye(5, dtype=torch.bool)
    own, context = context_losses(network, regions, labels, regions, labels, others)
    errors = [
        -network.context_logits(x[i], x[j]).log_softmax(0)[labels[j]].item()
        for i, j in itertools.permutations(range(5), 2)
    ]
    assert context.item() == pytest.approx(np.mean(errors))
    assert own.item() == pytest.approx(
        -network.own(x).log_softmax(1)[range(5), labels].mean().item()
    )
    alone = regions[:1], labels[:1]
    assert context_losses(network, *alone, *alone, others[:1, :1])[1] == 0


def test_pairs_are_drawn_evenly_within_each_image():
    drawn = Counter(
        zip(
            *(rows.tolist() for rows in draw_pairs(np.array([2, 0, 1, 0, 2, 0]), 12_000)),
            strict=True,
        )
    )
    expected = {(2, 2): 2000, (0, 4): 2000, (4, 0): 2000}
    expected |= dict.fromkeys(itertools.permutations([1, 3, 5], 2), 1000)
    assert drawn == pytest.approx(expected, rel=0.1)


def couples(images=150, seed=0):
    """A cup's neighbour is a fork three times in four, and otherwise a pen."""
    other = np.where(np.arange(images) % 4, 1, 2)
    codes = np.concatenate([np.zeros(images, int), other])
    features = np.eye(12)[codes] + 0.02 * np.random.default_rng(seed).normal(size=(2 * images, 12))
    return (
        100 + 50 * features,
        np.array(["cup", "fork", "pen"])[codes],
        np.tile(np.arange(images), 2),
    )


def fitted(**settings):
    return ContextFeatures(**{"width": 16, "steps": 5, "device": "cpu"} | settings).fit(*couples())


def test_the_default_learns_p_of_y_given_x_and_only_the_published_head_reads_the_neighbour():
    features = couples(seed=1)[0]
    model = fitted(steps=300)
    assert list(model.classes_) == ["cup", "fork", "pen"]
    assert np.allclose(model.predict_context(features[:150]).mean(0), [0, 0.75, 0.25], atol=0.05)
    cups, others = features[:150], features[150:]
    assert np.array_equal(model.predict_context(cups, others), model.predict_context(cups))
    published = fitted(steps=300, query="neighbour")
    assert not np.allclose(*(published.predict_context(cups, j) for j in (cups, others)))


def test_the_dictionary_holds_each_kept_label_s_mean_and_share():
    features, labels, _ = couples()
    model = fitted(exclude=["fork"])
    layer, means = model.network_.dictionary, pd.DataFrame(features).groupby(labels).mean()
    assert np.allclose(
        layer.entries.numpy() * model.scale_ + model.mean_, means.drop("fork"), atol=1e-3
    )
    assert np.allclose(layer.prior, np.array([150, 38]) / 188)
    assert np.allclose(fitted(prior="uniform").network_.dictionary.prior, 1 / 3)
    assert np.allclose(
        sorted(fitted(prior="shuffled").network_.dictionary.prior), np.array([38, 112, 150]) / 300
    )
    real, noise = (
        fitted(dictionary=kind).network_.dictionary.entries for kind in ["means", "random"]
    )
    assert not torch.allclose(real, noise, atol=0.5)


def test_a_narrowed_dictionary_keeps_every_length_and_angle():
    features, labels, groups = couples()
    wide = np.tile(features, 30)
    model = ContextFeatures(8, steps=1, device="cpu").fit(wide, labels, groups)
    means = pd.DataFrame((wide - model.mean_) / model.scale_).groupby(labels).mean()
    entries = model.network_.dictionary.entries.numpy()
    assert entries.shape == (3, 128)
    assert np.allclose(entries @ entries.T, means @ means.T, rtol=1e-3)


def test_it_follows_scikit_learn_s_conventions():
    features, labels, groups = couples()
    before, state = features.copy(), torch.random.get_rng_state()
    model = fitted()
    joined = model.transform(features)
    assert joined.shape == (300, 28) and np.allclose(joined[:, :12], features)
    assert np.array_equal(
        clone(model).fit_transform(torch.tensor(features), pd.Series(labels), groups=groups), joined
    )
    assert np.array_equal(pickle.loads(pickle.dumps(model)).transform(features), joined)
    assert np.array_equal(fitted(join=False).transform(features), joined[:, 12:])
    assert not np.array_equal(fitted(random_state=1).transform(features), joined)
    assert np.array_equal(features, before) and torch.equal(state, torch.random.get_rng_state())
    assert list(model.set_output(transform="pandas").transform(features).columns[11:13]) == [
        "x11",
        "context0",
    ]
    pipeline = make_pipeline(fitted(join=False, steps=50), LogisticRegression())
    assert (
        pipeline.fit(features, labels, contextfeatures__groups=groups).score(features, labels) == 1
    )
    with pytest.raises(InputError):
        model.fit(features[:, :5], labels)
    with pytest.raises(NotFittedError):  # and not the old network on new columns
        model.transform(features[:, :5])


@pytest.mark.parametrize(
    "settings", [{"exclude": {"pen"}, "query": "neighbour"}, {"dictionary": None}]
)
def test_a_saved_model_gives_the_same_answers(tmp_path, settings):
    model, features = fitted(**settings), couples()[0]
    again = ContextFeatures.load(model.save(tmp_path / "model"), "cpu")
    assert np.array_equal(again.transform(features), model.transform(features))
    assert np.array_equal(
        again.predict_context(features, features), model.predict_context(features, features)
    )
    assert list(again.classes_) == list(model.classes_)


X, Y, GROUPS = couples(6)


@pytest.mark.parametrize(
    "settings, arguments, message",
    [
        ({}, (X, Y), "one image for each of the 12"),
        ({}, (X, Y[1:], GROUPS), "one label for each"),
        ({}, (X * np.nan, Y, GROUPS), "finite features"),
        ({}, (X, ["cup"] * 12, GROUPS), "one label, so"),
        ({}, (X, [None, *Y[1:]], GROUPS), "label is missing in rows 0"),
        ({}, (X, Y, range(12)), "No image holds two"),
        ({"exclude": ["cups"]}, (X, Y, GROUPS), "Did you mean 'cup'"),
        ({"exclude": set(Y)}, (X, Y, GROUPS), "leaves no label"),
        ({"query": "center"}, (X, Y, GROUPS), "Did you mean 'centre'"),
        ({"context_weight": -1}, (X, Y, GROUPS), "context_weight"),
        ({"steps": 0}, (X, Y, GROUPS), "steps"),
    ],
)
def test_a_bad_fit_is_refused_by_name(settings, arguments, message):
    with pytest.raises(InputError, match=message):
        ContextFeatures(**settings).fit(*arguments)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu():
    features = couples()[0]
    on_cpu, on_gpu = (
        fitted(query="neighbour", steps=20, device=device) for device in ["cpu", "cuda"]
    )
    assert on_gpu.network_.own.weight.is_cuda
    assert np.allclose(on_gpu.transform(features), on_cpu.transform(features), atol=0.02)
    expected = features_of(PICTURES)
    assert np.allclose(
        features_of(PICTURES, device="cuda"), expected, atol=0.05 * np.abs(expected).max()
    )


def test_colliders_equal_a_loop_over_all_triples():
    random = np.random.default_rng(0)
    held = random.random((2000, 26)) < np.where(random.random((2000, 1)) < 0.5, 0.05, 0.3)
    held[:, 3], held[:, 25] = held[:, 0] | held[:, 1], held[:, 23] | held[:, 24]
    boxes = pd.DataFrame(np.argwhere(held), columns=["image", "label"])

    def g(x, y, rows=slice(None)):
        cells = np.bincount(2 * held[rows, x] + held[rows, y], minlength=4).reshape(2, 2)
        expected = np.outer(cells.sum(1), cells.sum(0)) / cells.sum()
        return 2 * special.rel_entr(cells, expected).sum() * np.sign((cells - expected)[1, 1])

    needed, expected = special.chdtri(2, 0.01 / (26 * 25 * 12)), {}
    for z in range(26):
        linked = [x for x in range(26) if x != z and g(x, z) > special.chdtri(1, 0.01)]
        for x, y in itertools.combinations(linked, 2):
            if (inside := g(x, y, held[:, z])) >= -needed:
                continue
            if (gain := -inside + abs(g(x, y, ~held[:, z])) - abs(g(x, y))) > needed:
                expected[x, y, z] = gain / (4000 * np.log(2))
    found = find_colliders(boxes, images=2000).set_index(["first", "second", "collider"])["gain"]
    assert {(0, 1, 3), (23, 24, 25)} <= set(expected) and dict(found) == pytest.approx(expected)


def test_padded_neighbours_may_have_any_label():
    network, regions, labels = ContextNetwork(4, 3), torch.rand(2, 2, 4), torch.tensor([0, 1])
    paired = torch.tensor([[True, False], [True, True]])
    losses = [
        context_losses(
            network, regions[:, 0], labels, regions, torch.tensor([[1, pad], [2, 0]]), paired
        )
        for pad in (0, -1, -100)
    ]
    assert losses[0] == losses[1] == losses[2]


def test_features_and_labels_in_different_orders_are_refused():
    features = pd.DataFrame(np.eye(len(BOXES)))[::-1]
    with pytest.raises(InputError, match="different indexes"):
        ContextFeatures().fit(features, BOXES["label"], BOXES["image"])
