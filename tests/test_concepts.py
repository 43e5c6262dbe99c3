"""Concept extraction: its measures, topics, patterns and extractor."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.manifold import spectral_embedding

from causalnb import (
    ConceptExtractor,
    InputError,
    bias_rates,
    concept_scores,
    find_topics,
    hearst_concepts,
    new_concept_scores,
    plot_bias,
    read_entries,
)
from causalnb.core.models import load_model
from causalnb.foundations.frontdoor import frontdoor_formula
from causalnb.language.spans import check_spans
from causalnb.text.concept_batches import Candidate, batches, best_threshold
from causalnb.text.concept_extraction import overlap_matrix, pointer_loss, spectral_points
from causalnb.text.concept_names import locate_concepts
from causalnb.text.concept_topics import entity_topics, lda_prompts
from causalnb.worlds.encyclopedia import encyclopedia_world, write_entries
from causalnb.worlds.scm import SCM, Coin

LABELLED = [
    ("Ada is a Welsh poet.", ["poet", "Welsh poet"]),
    ("Bo is a poet and chef.", ["poet", "chef"]),
    ("Tide is a novel.", ["novel"]),
    ("《海》是一部网络小说。", ["小说", "网络小说"]),
    ("王明是一位诗人。", ["诗人"]),
    ("Nothing here 🙂", []),
]
TEXTS, CONCEPTS = map(list, zip(*LABELLED, strict=True))
ODD = ["", " \n", "🙂", "Ada 是 a поэт\ud83d", "[SEP] <pad>", "Ada is a poet. " * 60]


def quick(model="stand-in", **settings):
    return ConceptExtractor(model, **{"epochs": 2, "topics": None, "device": "cpu"} | settings)


@pytest.fixture(scope="module")
def fitted():
    return quick(epochs=80, topics="auto").fit(TEXTS, CONCEPTS)


def test_bias_rates_equal_a_count_by_hand():
    true = [["writer"], ["Welsh writer"], ["writer", "novel"], ["Writer"], ["novel"]]
    found = [["gothic novel", "novel"], ["novelist"], ["novel"], [], ["writer"]]
    rates = bias_rates(true, found, ["writer", "novel", "film"])
    assert rates.loc["writer"].tolist() == [0, 1 / 4, 0]
    assert rates.loc["novel"].tolist() == [1 / 2, 0, 0]
    assert rates.loc["film"].isna().all()
    assert bias_rates([["作家"], ["小说"]], [["网络小说"], []]).at["作家", "小说"] == 1
    assert not bias_rates(true, true).to_numpy().any()
    assert bias_rates([], [], ["writer"]).isna().all(axis=None)
    assert len(plot_bias(rates).get_xticklabels()) == 3


def test_scores_ignore_case_spacing_and_repeats():
    scores = concept_scores([["rock band", "group"], ["city"]], [["Rock  band"] * 2 + ["x"], []])
    assert scores.tolist() == pytest.approx([1 / 2, 1 / 3, 2 / 5])


def test_relative_recall_pools_what_the_systems_found():
    systems = {"a": [["poet", "war poet", "novel"]], "b": [["nurse", "war poet"]], "c": [[]]}
    judged = {"correct": [["war poet", "nurse", "unfound"]], "known": [["poet"]]}
    table = new_concept_scores(systems, **judged)
    assert table.loc["a"].tolist() == pytest.approx([1, 2, 2 / 3, 1 / 2, 4 / 7])
    assert table["relative recall"].tolist() == [0.5, 1, 0]
    assert new_concept_scores({"a": systems["a"]}, **judged).at["a", "relative recall"] == 1


def blocks(count, seed):
    random = np.random.default_rng(seed)
    return [
        [f"b{block}c{i}" for i in random.choice(5, 2, replace=False)]
        for block in range(count)
        for _ in range(30 + 20 * block)
    ]


def test_overlap_equals_the_formula_on_sets():
    taxonomy = [*blocks(3, 0), ["b0c0", "narrow"]]
    overlap = overlap_matrix(taxonomy)
    members = {c: {e for e, row in enumerate(taxonomy) if c in row} for c in overlap.index}
    for (a, left), (b, right) in itertools.product(members.items(), repeat=2):
        assert overlap.at[a, b] == len(left & right) / min(len(left), len(right))
    assert overlap.at["narrow", "b0c0"] == 1 and overlap.at["b0c0", "b1c0"] == 0
    assert "narrow" not in overlap_matrix(taxonomy, top=15)


def test_spectral_points_agree_with_scikit_learn():
    weights = np.random.default_rng(0).random((12, 12))
    weights = (weights + weights.T) * (1 - np.eye(12))
    theirs = spectral_embedding(weights, n_components=3, drop_first=False, random_state=0)
    ours = spectral_points(weights, 0)[:, :3] / np.sqrt(weights.sum(1))[:, None]
    assert np.allclose(abs(ours), abs(theirs), atol=1e-6)


@pytest.mark.parametrize("count", [3, 5, 9])
def test_separate_blocks_are_recovered_and_counted(count):
    topics = find_topics(blocks(count, count)).of_concept
    assert len(set(topics.values())) == len({(c[:2], t) for c, t in topics.items()}) == count


def test_topics_of_tiny_and_unlinked_taxonomies():
    assert find_topics([["a"], ["b"]]).of_concept == {"a": "a", "b": "b"}
    assert len(find_topics([[f"c{i}"] for i in range(8)]).of_concept) == 8
    assert len(find_topics([list("abcdef")]).of_concept) == 6
    named = {"poet": "person", "chef": "person", "novel": "work"}
    rows = [["novel", "poet", "chef"], ["Gothic novel"], ["novel", "poet"], ["x"], []]
    assert entity_topics(rows, named) == ["person", "work", "person", "other", "other"]


def test_lda_separates_two_vocabularies():
    texts = ["river boat water fish"] * 10 + ["足球比赛球队"] * 10
    own, new = lda_prompts(texts, ["fish boat", "足球"], count=2)
    assert new == [own[0], own[-1]] and own[0] != own[-1]


@pytest.mark.parametrize(
    "text, entity, expected",
    [
        ("Ada was a Welsh poet and chef who lived here.", "", ["Welsh poet", "chef"]),
        ("Brie is a type of soft cheese produced in France.", "", ["soft cheese"]),
        ("They grow citrus fruits such as limes.", "limes", ["fruits"]),
        ("他种了水果，例如苹果。", "苹果", ["水果"]),
        ("Oslo and other cities are cold.", "Oslo", ["cities"]),
        ("We met Ada, a poet, there.", "Ada", ["poet"]),
        ("We met Canada, a country.", "Ada", []),
        ("《海》是连载于某网的一部网络小说，作者是王明。", "", ["网络小说"]),
        ("他种了苹果等水果。", "苹果", ["水果"]),
        ("它是一款 Android 游戏。", "", ["Android 游戏"]),
        ("它是一部3D电影😀", "", ["3D电影"]),
        ("他是一位诗人.", "", ["诗人"]),
        ("Ada is a  Welsh\r\npoet\n\nEarly life", "", ["Welsh poet"]),
        ("We met Ada\u00a0Li, a poet🎉", "Ada Li", ["poet"]),
        ("It is a cafe\u0301 chain.", "", ["cafe\u0301 chain"]),
        ("", "", []),
    ],
)
def test_hearst_patterns(text, entity, expected):
    assert hearst_concepts([text], [entity], keep="phrase") == [expected]


def test_hearst_heads():
    texts = ["It is a gothic novel.", "它是一部网络小说。"]
    assert hearst_concepts(texts) == [["gothic novel", "novel"], ["网络小说", "小说"]]


def test_a_mention_changes_the_text_and_not_the_concepts():
    world = encyclopedia_world(mentions=1)
    rich, stubs = write_entries(world, 200), write_entries(world.do(mentions=0), 200)
    assert rich["concepts"].equals(stubs["concepts"]) and rich["entity"].equals(stubs["entity"])
    for table, count in [(rich, 1), (stubs, 0)]:
        assert all(all(row.values()) for row in locate_concepts(table["text"], table["concepts"]))
        found = locate_concepts(table["text"], [[c] for c in rich["mentioned"]])
        assert {len(places) for row in found for places in row.values()} == {count}


def test_the_frontdoor_formula_is_exact_in_the_papers_graph():
    world = SCM(
        k=Coin(0.3),
        x=Coin(lambda k: 0.1 + 0.7 * k),
        p=Coin(lambda x: 0.2 + 0.7 * x),
        s=Coin(lambda k, p: 0.1 + 0.3 * k + 0.5 * k * p),
    )
    table = world.distribution("x", "p", "s").to_numpy().reshape(2, 2, 2)
    adjusted = frontdoor_formula(table.sum(2), table[..., 1] / table.sum(2))
    assert np.allclose(adjusted, [world.do(x=x).mean("s") for x in (0, 1)])


def test_strings_count_everywhere_and_spans_in_one_place():
    text = "Art party: ART, folk art"
    assert locate_concepts([text], [["art", "par"]]) == [
        {"art": [(0, 0), (3, 3), (6, 6)], "par": []}
    ]
    spans = [(16, 24, "x"), {"start": 21, "end": 24, "label": "x"}]
    assert locate_concepts([text], [spans]) == [{"folk art": [(5, 6)], "art": [(6, 6)]}]


def test_the_loss_equals_its_formula():
    random = torch.Generator().manual_seed(0)
    p, q = (torch.rand(shape, generator=random).softmax(-1) for shape in [(2, 6), (2, 4, 5)])
    mentions = torch.tensor([[[0, 1, 1], [3, 4, 1], [1, 1, 2], [0, 0, 0]], [[0, 0, 0]] * 4])
    twice, once = p[0, 1] * q[0, 0, 1] + p[0, 4] * q[0, 1, 4], p[0, 2] * q[0, 2, 1]
    expected = -((twice.log() + once.log()) / 2 + p[1, 0].log()) / 2
    assert torch.allclose(pointer_loss(p.log(), q.log(), mentions), expected)


def test_the_threshold_separates_right_from_wrong():
    found = [[Candidate("a", 0, 1, 0.4), Candidate("b", 1, 2, 0.2)], [Candidate("a", 0, 1, 0.3)]]
    assert 0.3 < best_threshold(found, [["A"], []]) <= 0.4


def test_it_learns_nested_concepts_in_both_languages_and_abstains(fitted):
    assert list(map(set, fitted.predict(TEXTS))) == list(map(set, CONCEPTS))
    assert fitted.score(pd.Series(TEXTS, index=list("abcdef")), CONCEPTS) == 1


def test_pointers_avoid_prompt_and_padding_and_ignore_their_batch(fitted):
    read, prompts = (read_entries(t, "stand-in", device="cpu") for t in (TEXTS, ["a b", ""] * 3))
    network, cpu = fitted.network_.eval(), torch.device("cpu")
    rows, batch = next(batches(read, prompts, 64, cpu))
    starts, states = network(batch)
    firsts = torch.arange(states.shape[1]).expand(len(rows), -1)
    ends = network.ends(states, batch.in_text, firsts)
    for place, row in enumerate(rows):
        words = len(read[row].words)
        alone = network(next(batches([read[row]], [prompts[row]], 1, cpu))[1])[0][0]
        assert torch.allclose(starts[place, : words + 1].exp(), alone.exp(), atol=1e-5)
        for first, end in zip(firsts[place, :words], ends[place].exp(), strict=False):
            assert end[first:words].sum().item() == pytest.approx(1, abs=1e-5)


def test_odd_texts_give_valid_spans_and_a_higher_threshold_a_subset(fitted):
    texts = TEXTS + ODD
    table = fitted.extract(texts, threshold=0.01)
    assert all(texts[r.row][r.start : r.end] == r.concept for r in table.itertuples())
    spans = [
        table.loc[table["row"] == row, ["start", "end", "concept"]] for row in range(len(texts))
    ]
    check_spans(texts, [part.to_numpy().tolist() for part in spans], nested=True)
    low, high, highest = (fitted.predict(texts, threshold=t) for t in (0.01, 0.3, 0.8))
    assert all(set(a) >= set(b) >= set(c) for a, b, c in zip(low, high, highest, strict=True))
    assert low != highest and low[6] == low[7] == [] and fitted.predict([]) == []


def test_a_concept_beyond_the_encoders_window_is_found():
    texts = ["la " * words + "poet" for words in (150, 160, 170)]
    table = quick(epochs=25).fit(texts, [["poet"]] * 3).extract(["la " * 200 + "poet"])
    assert table.loc[0, ["concept", "start"]].tolist() == ["poet", 600]


def test_a_concept_keeps_the_confidence_of_all_its_mentions():
    text = "Ada is a poet. " * 300
    extractor = quick(epochs=40).fit(TEXTS, CONCEPTS)
    read, prompts = (read_entries([t], "stand-in", device="cpu") for t in (text, ""))
    _, batch = next(batches(read, prompts, 1, torch.device("cpu")))
    starts, states = extractor.network_.eval()(batch)
    poets = torch.arange(3, 1500, 5)
    ends = extractor.network_.ends(states, batch.in_text, poets[None])[0, range(300), poets]
    exact = (starts[0, poets + 1] + ends).exp().sum().item()
    found = extractor.extract([text], threshold=0.01).set_index("concept")["confidence"]
    assert exact > 0.1 and found["poet"] == pytest.approx(exact, abs=0.01)


def test_a_few_texts_with_many_concepts_each_lose_none():
    concepts = ["poet", "chef", "nurse", "singer", "pilot", "judge", "monk"]
    texts = ["Ada is a " + ", ".join(concepts)] * 3
    assert quick(epochs=60).fit(texts, [concepts] * 3).score(texts, [concepts] * 3) == 1


def test_scoring_takes_spans_as_fitting_does(fitted):
    assert fitted.score(iter(TEXTS[:1]), [[(9, 19, "x"), (15, 19, "x")]]) == 1


def test_the_prompt_can_decide_the_answer():
    texts, prompts = ["poet or novel"] * 4, ["person", "work"] * 2
    extractor = quick(epochs=200).fit(texts, [["poet"], ["novel"]] * 2, prompts=prompts)
    assert extractor.predict(texts[:2], prompts=prompts[:2]) == [["poet"], ["novel"]]
    look = extractor.attention(texts[0], prompt="work")
    assert look["word"].tolist() == ["work", "poet", "or", "novel"] and look["start"].idxmax() == 3
    assert 0 < look["attention"].sum() <= 1
    with pytest.raises(InputError, match="with prompts"):
        extractor.predict(texts)


def test_the_entity_can_decide_the_answer():
    texts, names = ["Ada the poet wrote Tide the novel"] * 4, ["Ada", "Tide"] * 2
    extractor = quick(epochs=60).fit(texts, [["poet"], ["novel"]] * 2, entities=names)
    assert extractor.predict(texts[:2], entities=names[:2]) == [["poet"], ["novel"]]
    with pytest.raises(InputError, match="with entities"):
        extractor.predict(texts)


def test_a_graph_teaches_topics_of_the_users_own():
    extractor = quick(topics={"poet": "person", "river": "place"})
    extractor.fit(TEXTS, CONCEPTS, graph=(["It flows north."] * 3, [["river"]] * 3))
    assert extractor.predict_topics(["It flows north.", TEXTS[0]]) == ["place", "person"]


def test_fine_tuning_learns_and_leaves_the_original(fitted):
    before, texts = fitted.extract(TEXTS), ["Dal: stew", "Pho: soup", "Nan: bread"]
    concepts = [["stew"], ["soup"], ["bread"]]
    assert fitted.fine_tune(texts, concepts).predict(texts) == concepts
    assert fitted.extract(TEXTS).equals(before)


def test_saving_loses_nothing(fitted, tmp_path):
    restored = ConceptExtractor.load(fitted.save(tmp_path / "model"), "cpu")
    assert restored.extract(TEXTS + ODD).equals(fitted.extract(TEXTS + ODD))
    assert restored.get_params() == fitted.get_params()
    assert {file.suffix for file in (tmp_path / "model").iterdir()} == {".json", ".safetensors"}
    assert pickle.loads(pickle.dumps(fitted)).predict(TEXTS) == fitted.predict(TEXTS)


def test_a_seed_repeats_and_the_users_model_is_kept(tmp_path):
    pair = tuple(load_model("stand-in", "text", "cpu", torch.float32))
    weights, state = [p.clone() for p in pair[0].parameters()], torch.get_rng_state()
    first = quick(pair).fit(TEXTS, CONCEPTS)
    again = clone(first).fit(read_entries(TEXTS, pair), CONCEPTS)
    assert first.losses_ == again.losses_ != quick(pair, seed=1).fit(TEXTS, CONCEPTS).losses_
    assert all(map(torch.equal, weights, pair[0].parameters()))
    assert torch.equal(state, torch.get_rng_state())
    assert ConceptExtractor.load(first.save(tmp_path / "model"), "cpu").losses_ == first.losses_


def test_concepts_missing_from_their_texts_are_named():
    with pytest.warns(UserWarning, match="Rows 6 "):
        quick().fit([*TEXTS, "A dog."], [*CONCEPTS, ["animal"]])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: quick().fit("one text", CONCEPTS), "list or column"),
        (lambda: quick().fit([None, *TEXTS[1:]], CONCEPTS), "rows 0"),
        (lambda: quick().fit(TEXTS, CONCEPTS[1:]), "5 rows"),
        (lambda: quick().fit(TEXTS, ["poet"] * 6), "Row 0 .* give a list"),
        (lambda: quick().fit(TEXTS, [*CONCEPTS[:5], [np.nan]]), "Row 5 .* not a string"),
        (lambda: quick().fit(TEXTS, [*CONCEPTS[:5], [(0, 99, "x")]]), "Row 5.*outside"),
        (
            lambda: quick().fit(TEXTS, [*CONCEPTS[:5], [(0, 9, "x"), (8, 12, "x")]]),
            "Row 5.*overlap",
        ),
        (lambda: quick().fit(TEXTS, [["absent"]] * 6), "three or more"),
        (lambda: quick().fit(TEXTS, CONCEPTS, entities=["Ada"]), "1 entities"),
        (lambda: quick().fit(TEXTS, CONCEPTS, prompts=["a"]), "1 prompts"),
        (lambda: quick().fit(TEXTS, CONCEPTS, graph=(TEXTS, CONCEPTS)), "graph needs topics"),
        (lambda: quick().fit(["a " * 20_001], [["a"]]), "over 20,000 words"),
        (lambda: quick(threshold=2).fit(TEXTS, CONCEPTS), "threshold"),
        (lambda: quick(width=30).fit(TEXTS, CONCEPTS), "multiple of 4"),
        (lambda: quick(topics=5).fit(TEXTS, CONCEPTS), "topics must"),
        (lambda: find_topics([[], []]), "No entity"),
        (lambda: find_topics([["a"]], counts=1), "counts"),
        (lambda: bias_rates([["a"]], []), "0 rows"),
        (lambda: hearst_concepts(["a"], keep="heads"), "Did you mean 'head'"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_an_unfitted_extractor_says_so():
    with pytest.raises(NotFittedError):
        quick().predict(TEXTS)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(tmp_path):
    trained = quick(epochs=80, topics="auto", device="cuda").fit(TEXTS, CONCEPTS)
    on_cpu = ConceptExtractor.load(trained.save(tmp_path / "model"), "cpu")
    there, here = (e.extract(TEXTS).sort_values(["row", "concept"]) for e in (trained, on_cpu))
    assert there["concept"].tolist() == here["concept"].tolist() != []
    assert np.allclose(there["confidence"], here["confidence"], atol=0.05)


def test_half_an_emoji_is_a_concept_like_any_other():
    true, found = [["poet\ud83d"], ["cook"]], [["cook"], ["cook"]]
    rates = bias_rates(true, found)
    assert rates.loc["poet\ud83d", "cook"] == 1 and "poet\ud83d" in find_topics(true).of_concept
    plot_bias(rates).figure.canvas.draw()


@pytest.mark.parametrize("call", [concept_scores, bias_rates, hearst_concepts, quick().fit])
def test_columns_in_different_orders_are_refused(call):
    with pytest.raises(InputError, match="different indexes"):
        call(pd.Series(CONCEPTS), pd.Series(CONCEPTS)[::-1])
