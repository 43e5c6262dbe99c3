"""Mining, the word graph, and the generator of causes and effects."""

import itertools
import json
from collections import Counter
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone

from causalnb import CauseEffectGenerator, build_word_graph, mine_pairs, score_answers
from causalnb.core.encoding import encode_texts
from causalnb.core.errors import InputError
from causalnb.core.models import fingerprint, load_model
from causalnb.datasets.pair_readers import PAIR_READERS
from causalnb.generation.cause_effect import ask
from causalnb.generation.guided_generation import Answer, choose_different, guided_candidates
from causalnb.generation.pair_tuning import blank_writer, pair_batches
from causalnb.language.connectives import CAUSE_FIRST, EFFECT_FIRST
from causalnb.language.stems import stem, stems
from causalnb.worlds.townsfolk import CAUSES, EVENT_OF, TROUBLES, sample_diary, town_world

PAIRS = [
    ("rain fell", "wet street"),
    ("pipes burst", "wet street"),
    ("it rained", "wet grass"),
    ("frost came", "pipes burst"),
]


def mined(*texts, **options):
    return [pair[:2] for pair in mine_pairs(texts, **options)]


@pytest.mark.parametrize(
    "text, cause, effect",
    [
        ("He did not sing because he was ill.", "he was ill", "He did not sing"),
        ("The delay was mainly due to fog.", "fog", "The delay"),
        ("The fire was caused by a candle.", "a candle", "The fire"),
        ("Smoking can cause cancer!", "Smoking", "cancer"),
        ("Owing to ice, the road shut.", "ice", "the road shut"),
        ("It rained. As a result, play stopped.", "It rained", "play stopped"),
        ("It rained and so play stopped.", "It rained", "play stopped"),
        ("No trains ran because of snow.", "snow", "No trains ran"),
        ("Not " + "only " * 60 + "fog causes delay.", "Not " + "only " * 60 + "fog", "delay"),
        ("\ufeffCROPS FAILED DUE\r\nTO DROUGHT.\r\n", "DROUGHT", "CROPS FAILED"),
    ],
)
def test_a_claim_is_split_the_right_way_round(text, cause, effect):
    assert mined(text) == [(cause, effect)]


def test_every_connective_is_found():
    for phrase in CAUSE_FIRST:
        assert mined(f"Heat, {phrase} thirst.") == [("Heat", "thirst")], phrase
    for phrase in EFFECT_FIRST:
        assert mined(f"Thirst {phrase} heat.") == [("heat", "Thirst")], phrase


@pytest.mark.parametrize(
    "text",
    [
        "Vaccines do not cause autism.",
        "The crash wasn’t really caused by ice.",
        "Sugar never leads to fever.",
        "Sugar doesn't seem to cause acne.",
        "Sugar no longer causes acne.",
        "Sugar is unlikely to cause acne.",
        "No vaccine causes autism.",
        "Neither rain nor wind caused the crash.",
        "The fall caused no injury.",
        "Did it sink because it leaked?",
        "Was he tired? So he claimed.",
        "The soup was so hot.",
        "Police found the cause of death.",
        "We printed the results in red.",
        "The horse was led to water.",
        "The train is due to arrive soon.",
        "This is because of that.",
        "",
        "rain " * 500 + "causes floods",
    ],
    ids=lambda text: text[:30],
)
def test_what_asserts_no_cause_is_left(text):
    assert mined(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "The fire was caused mainly by candles.",
        "Floods, caused in part by rain, hit the town.",
        "A fire caused, police say, by candles.",
        "Rust is often caused when iron gets wet.",
    ],
)
def test_a_passive_is_not_read_backwards(text):
    assert mined(text) == []


def test_mining_is_lazy_and_drops_repeats(tmp_path):
    endless = (f"Fault {n} caused smoke." for n in itertools.count())
    assert [pair.row for pair in itertools.islice(mine_pairs(endless), 3)] == [0, 1, 2]
    assert next(endless).startswith("Fault 3")
    twice = "Rain causes floods.", "floods because of rain"
    assert len(mined(*twice)) == 1 and len(mined(*twice, unique=False)) == 2
    (tmp_path / "a.txt").write_text("\r\n\r\n".join(twice), encoding="utf-8-sig")
    with open(tmp_path / "a.txt", encoding="utf-8") as lines:
        assert [pair[:2] for pair in mine_pairs(lines)] == [("Rain", "floods")]


def test_inflections_share_a_stem_and_other_words_do_not():
    families = ["rain rains rained raining", "stop stopped", "study studies studied", "fall fell"]
    families += ["plan planned", "plane planes", "crash crashes", "close closed closing", "hop"]
    families += ["hope hoped", "cancel cancelled", "movie movies", "use used", "glass glasses"]
    keys = [set(map(stem, family.split())) for family in families]
    assert all(len(key) == 1 for key in keys) and len(set.union(*keys)) == len(families)
    assert stems("The baker’s fire didn't spread") == {"baker", "fire", "spread"}


def test_strengths_by_hand():
    graph = build_word_graph(PAIRS)  # 14 word pairs: rain in 4, wet in 5, and both in 2
    assert graph.strength("rains", "wet") == pytest.approx(2 / 14 / ((4 / 14) ** 0.66 * 5 / 14))
    assert graph.strength("rain", "wet", 0) == pytest.approx(2 / 14 / (4 / 14 * (5 / 14) ** 0.66))
    both = graph.strength("rain", "wet") * graph.strength("rain", "wet", 0)
    assert graph.strength("rain", "wet", 0.5) == pytest.approx(both**0.5)
    assert graph.strength("rain zebra", "wet") == pytest.approx(graph.strength("rain", "wet") / 2)
    assert graph.strength("wet", "rain") == graph.strength("zebra", "") == 0
    assert graph.forms("Raining") == ["rain", "rained"] and graph.forms("zebra") == []
    assert list(graph.neighbours("wet", "cause", min_count=2)) == ["rain"]
    assert set(graph.neighbours("frost", "effect")) == {"pipes", "burst"}
    assert graph.neighbours("frost", "cause") == graph.neighbours("zebra", "effect") == {}
    assert {"frost", "street"} <= {label.get_text() for label in graph.plot("pipes").texts}


def test_the_counts_are_those_of_each_side_s_stems_however_it_is_written():
    pairs = [
        ("X marks X, rain,rain.Rains", "well-known—floods\x00 (3.5 floods)"),
        ("the", "Baker’s bread\n didn't rise"),
        ("ÉTÉ rain 雨", "42"),
        ("frost", "x X x floods"),
    ]
    graph = build_word_graph(pairs)
    counted = {(stem(i), stem(j)): n for i, j, n, *_ in graph.edges().to_numpy()}
    assert counted == Counter((i, j) for c, e in pairs for i in stems(c) for j in stems(e))
    assert graph.forms("rained") == ["rain", "rains"]


def test_with_alpha_one_both_strengths_are_exp_pmi_across_chunks(monkeypatch):
    monkeypatch.setattr("causalnb.language.word_graph._PAIRS_AT_ONCE", 8000)
    rng, words = np.random.default_rng(0), ["ant", "bee", "cat", "dog", "elk"]
    pairs = [*map(tuple, rng.choice(words, (21_000, 2)).tolist()), ("fox", "ant")]
    joint, causes, effects = Counter(pairs), *map(Counter, zip(*pairs, strict=True))
    edges = build_word_graph(iter(pairs), alpha=1).edges()
    assert len(edges) == len(joint)
    for cause, effect, count, necessity, sufficiency in edges.to_numpy():
        assert count == joint[cause, effect]
        ratio = count * len(pairs) / causes[cause] / effects[effect]
        assert necessity == pytest.approx(ratio) and sufficiency == pytest.approx(ratio)


def test_the_town_s_effects_and_its_honest_diarists():
    others = np.prod([1 - TROUBLES[t] * p for t, p in CAUSES["flight"].items() if t != "fog"])
    assert town_world().effect("fog", "flight") == pytest.approx(0.6 * others)
    for gossip in (0, 1):
        claims = sample_diary(300, 1, gossip).query("cause != ''")
        events = claims[["cause", "effect"]].map(EVENT_OF.get).to_numpy()
        assert all(cause in CAUSES[effect] for cause, effect in events) == (not gossip)


def test_paraphrases_and_echoes_are_passed_over():
    texts = ["the road shut", "snow fell", "it snowed on the road", "a lorry shut the road", "ice"]
    pool = [Answer(text, "", -rank) for rank, text in enumerate(texts)][::-1]
    assert [a.text for a in choose_different("The road shut.", pool, 2)] == [texts[1], texts[3]]
    assert choose_different("The road shut.", pool[-1:]) == pool[-1:]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    blank = blank_writer(
        [text for side in ("cause", "effect") for pair in PAIRS for text in ask(pair, side)], "cpu"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAUSALNB_CACHE", str(tmp_path_factory.mktemp("cache")))
        return CauseEffectGenerator(blank, layers=None, epochs=80, learning_rate=5e-3).fit(PAIRS)


def test_each_direction_is_learned_and_every_answer_holds_its_keyword(fitted):
    assert set(fitted.causes("wet street", 2)) == {"rain fell", "pipes burst"}
    assert fitted.causes("pipes burst", 1) == ["frost came"]
    assert fitted.effects("pipes burst", 1) == ["wet street"]
    table = fitted.generate(pd.Series(["wet grass", "zebra"], index=[7, 3]), "cause")
    assert set(table["row"]) == {0, 1} and set(table.query("row == 1")["keyword"]) == {""}
    assert all(stems(row.keyword) <= stems(row.answer) for row in table.itertuples())
    assert fitted.generate([], "cause").empty


def test_a_keyword_that_cannot_be_written_is_skipped(fitted):
    prompts, keywords = ask(["wet street"], "cause"), [[["zebra"], ["frost"]]]
    (pool,) = guided_candidates(fitted.writers_["cause"], prompts, keywords, 2, 6)
    assert {answer.keyword for answer in pool} == {"frost"}


def test_saving_keeps_the_answers(fitted, tmp_path):
    loaded = CauseEffectGenerator.load(fitted.save(tmp_path / "model"), "cpu")
    assert loaded.epochs == 80 and loaded.graph_.edges().equals(fitted.graph_.edges())
    assert loaded.causes("wet street", 2) == fitted.causes("wet street", 2)


@pytest.mark.parametrize("task", ["causal", "seq2seq"])
def test_only_the_top_layer_of_a_copy_is_trained(task, tmp_path, monkeypatch):
    model = load_model("stand-in", task, "cpu", torch.float32)
    before, state = fingerprint(model), torch.get_rng_state()
    generator = CauseEffectGenerator(model, layers=1, max_pairs=3).fit(iter(PAIRS))
    assert fingerprint(model) == before and torch.equal(state, torch.get_rng_state())
    old, new = model.network.state_dict(), generator.writers_["cause"].network.state_dict()
    changed = [name for name in old if not torch.equal(old[name], new[name])]
    assert changed and all(n.startswith(("model.layers.1", "decoder.block.1")) for n in changed)
    assert generator.graph_.counts.sum() == 14
    assert len(generator.effects("frost came", 1, num_beams=2, max_new_tokens=8)) == 1
    monkeypatch.setenv("CAUSALNB_CACHE", str(tmp_path / "other"))
    again = CauseEffectGenerator(**generator.get_params()).fit(PAIRS)
    assert fingerprint(again.writers_["cause"]) == fingerprint(generator.writers_["cause"])
    (batch,) = pair_batches(model, ["why", "how so"], ["frost", "frost"], 4)
    for labels in batch["labels"]:
        assert model.tokenizer.decode(labels[labels >= 0]).strip() == "frost<end>"


def test_scores_against_cosines_worked_out_here():
    texts = ["rain fell hard", "rain fell", "a pipe burst"]
    vectors = encode_texts(texts, "stand-in").astype(float)
    cosine = vectors @ vectors.T / np.outer(*[np.linalg.norm(vectors, axis=1)] * 2)
    scores = score_answers(
        ["hard luck"] * 2, [texts[1:], texts[2:]], texts[:1] * 2, model="stand-in"
    )
    expected = [cosine[0, 1:].mean(), 1 - cosine[1, 2], cosine[0, 1:].max(), 1]
    np.testing.assert_allclose(scores, [expected, [cosine[0, 2], 0, cosine[0, 2], 0]], atol=1e-2)
    alone = score_answers(texts[:1], [texts[1:]], model="stand-in")
    np.testing.assert_allclose(alone, [expected[:2]], atol=1e-2)


BOOK = " ".join(map("".join, itertools.product("bcfhjkmnpqt", repeat=3)))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda g: mine_pairs("corpus.txt"), "open file"),
        (lambda g: mined("Fine.", None), "row 1"),
        (lambda g: build_word_graph(["Rain causes floods."]), "mine_pairs"),
        (lambda g: build_word_graph([("rain", "flood"), ("fog", np.nan)]), "Row 1"),
        (lambda g: build_word_graph(pd.DataFrame({"causes": [], "effect": []})), "'causes'"),
        (lambda g: build_word_graph([]), "no pair"),
        (lambda g: build_word_graph(pd.DataFrame(mine_pairs(["Fine."]))), "no pair"),
        (lambda g: build_word_graph([("it", "42")]), "no pair"),
        (lambda g: build_word_graph(PAIRS, alpha=2), "alpha"),
        (lambda g: g.graph_.strength("rain", "wet", 2), "weight"),
        (lambda g: g.generate(["wet"], "reason"), "direction"),
        (lambda g: g.generate(["wet", " "], "cause"), "row 1 is empty"),
        (lambda g: g.causes("wet", 0), "count"),
        (lambda g: clone(CauseEffectGenerator()).causes("wet"), "fit first"),
        (lambda g: CauseEffectGenerator(g.model, max_words=1).fit(PAIRS), "max_words"),
        (lambda g: CauseEffectGenerator(g.model, layers=0).fit(PAIRS), "layers"),
        (lambda g: CauseEffectGenerator("stand-in").fit(PAIRS).causes("wet " * 3000), "Prompt 0"),
        (lambda g: score_answers(["a"], [[]]), "no answers"),
        (lambda g: score_answers(["a"], None), "list of answers"),
        (lambda g: score_answers(["下雨"], [["路湿"]], model=g.model), "most letters"),
        (lambda g: g.causes("下雨了"), "most letters"),
        (lambda g: mine_pairs({"report.txt": "Rain causes floods."}), "not a dict"),
        (lambda g: build_word_graph([(BOOK, BOOK)]), "whole documents"),
        (lambda g: score_answers(["a"], [["b"]], ["c", "d"]), "2 references"),
    ],
)
def test_bad_input_is_named(fitted, call, message):
    with pytest.raises(InputError, match=message):
        call(fitted)


def test_the_readers():
    choice = {"index": "dev-0", "premise": "Ice melted.", "ask-for": "cause", "label": 1}
    why = {
        "index": "train-0",
        "cause": "Sun.",
        "effect": "Thaw.",
        "conceptual_explanation": "Heat.",
    }
    files = {"reasoning_dev.jsonl": [choice] * 2, "explanation_train.jsonl": [why]}
    tables = PAIR_READERS["e-care"](
        {name: "".join(f"{json.dumps(r)}\n" for r in rows).encode() for name, rows in files.items()}
    )
    assert tables["reasoning_dev"][["ask_for", "label"]].to_numpy().tolist() == [["cause", 1]] * 2
    assert list(tables["explanation_train"]) == ["id", "cause", "effect", "explanation"]
    files = {
        "cause.json": b'{"cause": {"7": "sun", "2": "frost"}}',
        "effect.json": b'{"effect": {"2": "ice", "7": "thaw"}}',
    }
    rows = PAIR_READERS["wikiwhy"](files)["pairs"].to_numpy().tolist()
    assert sorted(rows) == [["2", "frost", "ice"], ["7", "sun", "thaw"]]


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu(fitted):
    blank = fitted.model._replace(network=deepcopy(fitted.model.network).cuda())
    on_cuda = CauseEffectGenerator(**fitted.get_params() | {"model": blank}).fit(PAIRS)
    assert on_cuda.writers_["cause"].network.device.type == "cuda"
    assert set(on_cuda.causes("wet street", 2)) == set(fitted.causes("wet street", 2))
