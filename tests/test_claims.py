"""Cause-effect spans: the CRF, tags and pairs, scores, rules, the tagger, tables and graphs."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from causalnb import (
    CauseEffectTagger,
    InputError,
    Span,
    Tagger,
    claim_graph,
    connective_pairs,
    draw_claims,
    extract_claims,
    pair_scores,
)
from causalnb.core.devices import seeded
from causalnb.core.models import load_model
from causalnb.language.crf import CRF, best_path
from causalnb.language.spans import cut_words, from_bio, to_bio
from causalnb.text.cause_effect_spans import cheapest_cover, core_word, to_pairs, to_roles
from causalnb.text.claim_inputs import check_pairs, cut_sentences
from causalnb.worlds.incidents import fill_template, town_world, write_claims, write_log


def spelled(text, links):
    return {(text[slice(*cause)], text[slice(*effect)]) for cause, effect in links}


def place(text, part):
    return text.index(part), text.index(part) + len(part)


@pytest.mark.parametrize("scale", [1, 15])
def test_the_crf_equals_enumeration_in_a_ragged_batch(scale):
    lengths, names = [3, 1, 5, 2], ["O", "B-a", "I-a", "B-b", "I-b"]
    with seeded(scale):
        field, logits = CRF(5), (scale * torch.randn(11, 5)).requires_grad_()
        torch.nn.init.normal_(field.weights)
    totals, best, losses, tags = [], [], [], []
    for part in logits.split(lengths):
        paths = [
            path
            for path in product(range(5), repeat=len(part))
            if all(
                names[b][0] != "I" or names[a][1:] == names[b][1:]
                for a, b in zip((0, *path), path, strict=False)
            )
        ]
        steps = torch.tensor([(0, *path) for path in paths])
        scores = field.weights[steps[:, :-1], steps[:, 1:]] + part[range(len(part)), steps[:, 1:]]
        totals.append(scores.sum(1).logsumexp(0))
        losses.append(totals[-1] - scores[-1].sum())
        best += paths[scores.sum(1).argmax()]
        tags += paths[-1]
    assert torch.allclose(field.log_partition(logits, lengths), torch.stack(totals), atol=1e-4)
    assert (
        best_path(logits.numpy(force=True), lengths, field.transitions().numpy(force=True)).tolist()
        == best
    )
    ours, theirs = field.loss(logits, np.array(tags), lengths), sum(losses) / 11
    assert torch.isclose(ours, theirs, atol=1e-4)
    for a, b in zip(
        *(torch.autograd.grad(v, [logits, field.weights]) for v in (ours, theirs)), strict=True
    ):
        assert torch.allclose(a, b, atol=1e-4)


def test_a_window_that_opens_inside_a_span_has_an_ordinary_loss():
    assert 0 < CRF(3).loss(torch.zeros(2, 3), np.array([2, 2]), [2]) < 2


def test_adjacent_spans_of_one_role_survive_bio():
    text = "rain wind hail damage"
    links = check_pairs([text], [[(place(text, w), (15, 21)) for w in ("rain wind", "hail")]])[0]
    roles, words = to_roles(links)[0], cut_words(text)
    assert from_bio(words, to_bio(words, roles)) == roles
    assert to_pairs(text, roles) == links


@pytest.mark.parametrize(
    ("text", "roles", "expected"),
    [
        ("A gave B gave C", "cbe", "AB BC"),
        ("A from B from C", "ebc", "CB BA"),
        ("A from B gave C", "bce", "BA AC"),
        ("A gave B gave C gave D", "cbbe", "AB BC CD"),
        ("A and B gave C or D", "ccee", "AC AD BC BD"),
        ("A brought about B and C brought about D", "cece", "AB CD"),
        ("A from B for C gave D", "ecce", "BA CD"),  # the "or" in "for" makes no list
        ("A and B", "cc", ""),
        ("A gave B", "bb", ""),
        ("A", "b", ""),
    ],
)
def test_roles_decode_to_pairs(text, roles, expected):
    names = {"c": "cause", "e": "effect", "b": "both"}
    spans = [Span(*place(text, n), names[role]) for n, role in zip("ABCD", roles, strict=False)]
    assert spelled(text, to_pairs(text, spans)) == set(map(tuple, expected.split()))


@pytest.mark.parametrize("seed", range(8))
def test_the_cover_is_the_cheapest_of_all_subsets(seed):
    random = np.random.default_rng(seed)
    costs = np.where(random.random((3, 4)) < 0.3, np.inf, random.random((3, 4)))
    cells = list(map(tuple, np.argwhere(np.isfinite(costs))))

    def touched(chosen):
        return {i for i, _ in chosen}, {j for _, j in chosen}

    subsets = (s for size in range(8) for s in combinations(cells, size))
    least = min(sum(costs[c] for c in s) for s in subsets if touched(s) == touched(cells))
    found = cheapest_cover(costs)
    assert touched(found) == touched(cells)
    assert sum(costs[cell] for cell in found) == pytest.approx(least)


def test_core_words():
    cores = {"the sudden loss of power": "loss", "U.S. sanctions": "sanctions", "(!)": "(!)"}
    assert {t: t[slice(*core_word(t, (0, len(t))))] for t in cores} == cores


def test_scores_by_hand():
    text = "Heavy traffic led to long delays."
    cause, effect = place(text, "Heavy traffic"), place(text, "long delays")
    gold = [[(cause, effect)], []]
    assert pair_scores([text, ""], gold, [[(effect, cause)], []])["f1"].tolist() == [
        0,
        0,
        0,
        0,
        1,
        0.5,
    ]
    short = [[(place(text, "traffic"), effect)], []]
    assert pair_scores([text, ""], gold, short)["f1"].tolist() == pytest.approx(
        [0, 1, 2 / 3, 1, 1, 0.5]
    )
    surplus = pair_scores([text], gold[:1], [gold[0] + short[0]])
    assert surplus.loc["overlapping pairs"].tolist() == pytest.approx([0.5, 1, 2 / 3, 1])


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([[], [((0, 4), (5, 99))]], "Row 1.*outside"),
        ([[], [("rain", "floods")]], "Row 1.*not a pair"),
        ([[], [(0, 4, "cause")]], "Row 1.*not a pair"),
        ([[], None], "Row 1.*list of pairs"),
        ([[]], "2 texts"),
    ],
)
def test_bad_pairs_are_named(pairs, message):
    with pytest.raises(InputError, match=message):
        pair_scores(["", "rain floods"], pairs, [[], []])


def test_sentences():
    expected = [
        "Dr. J. Lee of the U.S. Navy saw 3.5 mm, e.g. in\r\nKent.",
        "it rained.[2]",
        "They lack vitamin D.",
        "The end 😀?",
        "Title",
        "one",
        "two",
        "大雨导致洪水。",
        "道路关闭了。",
    ]
    text = "\ufeff{} {} {} {}\n{}\r\n\r\n- {}\n2. {}\n\n{}{}  ".format(*expected)
    assert [text[a:b] for a, b in cut_sentences(text)] == expected
    for endless in ("word " * 900, "字" * 2500, " " * 3000):
        parts = [endless[a:b] for a, b in cut_sentences(endless)]
        assert all(len(part) <= 1000 for part in parts)
        assert "".join("".join(parts).split()) == "".join(endless.split())


@pytest.mark.parametrize(
    ("text", "unit", "expected"),
    [
        ("Heavy\n rain  caused floods.", "side", {("Heavy\n rain", "floods")}),
        (
            "Rain caused floods, which led to delays.",
            "side",
            {("Rain", "floods"), ("floods", "delays")},
        ),
        ("Because it rained, roads shut.", "side", {("it rained", "roads shut")}),
        ("Rain fell. Therefore, roads shut.", "side", {("Rain fell", "roads shut")}),
        ("Because he can he runs because it pays", "side", {("it pays", "Because he can he runs")}),
        ("debt leads to debt collection", "side", {("debt", "debt collection")}),
        (
            "In May, rain and hail caused damage to crops.",
            "phrase",
            {("rain", "damage"), ("hail", "damage")},
        ),
        ("The loss of power was caused by a storm in Kent.", "phrase", {("a storm", "The loss")}),
        ("Rain did not cause floods. Did hail cause damage?", "side", set()),
    ],
)
def test_connectives(text, unit, expected):
    assert spelled(text, connective_pairs([text], unit)[0]) == expected


def test_a_span_that_is_repeated_gets_its_own_offsets():
    assert connective_pairs(["debt causes debt", "debt results from debt"]) == [
        [((0, 4), (12, 16))],
        [((18, 22), (0, 4))],
    ]


def test_half_an_emoji_keeps_its_place():
    claims = extract_claims(["\ud83d rain caused floods"])
    assert claims[["cause", "effect_start"]].to_numpy().tolist() == [["? rain", 14]]


def test_connectives_refuse_other_scripts_and_a_bare_string():
    with pytest.raises(InputError, match="English"):
        extract_claims(["大雨导致洪水。"])
    with pytest.raises(InputError, match="list or column"):
        extract_claims("report.txt")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("In May, {C} caused {E}", "asserted"),
        ("{C} not only caused {E}", "asserted"),
        ("{E} came not from hail but from {C}", "asserted"),
        ("{C}, which was not forecast, caused {E}", "asserted"),
        ("{C} did not, in fact, cause {E}", "denied"),
        ("{C} failed to cause {E}", "denied"),
        ("{C} may cause {E}", "hedged"),
        ("{C} didn’t cause {E}", "denied"),
        ("{C} caused no {E}", "denied"),
        ("there is no good evidence that {C} causes {E}", "denied"),
        ("does {C} cause {E}?", "questioned"),
        ("{C} prevents {E}", "prevents"),
    ],
)
def test_only_what_is_asserted_reaches_the_graph(template, expected):
    row = fill_template(template, {"C": "rain", "E": "floods"})
    pairs = [[tuple((a + 9, b + 9) for a, b in row["pairs"][0])]]
    claims = extract_claims([f"Not now. {row['text']} Why?"], pairs=pairs)
    assert claims[["stance", "sentence"]].to_numpy().tolist() == [[expected, row["text"]]]
    assert claim_graph(claims).number_of_edges() == (expected in ("asserted", "hedged"))


def test_tables_and_graphs():
    documents = pd.Series(
        [
            "😀 Hello. The floods caused debt. Floods cause debts.",
            "",
            "Debt led to floods. $5 caused $6.",
        ],
        index=["b", "a", "c"],
    )
    claims = extract_claims(documents)
    assert claims["document"].tolist() == ["b", "b", "c"]
    for row in claims.itertuples():
        assert documents[row.document][row.cause_start : row.cause_end] == row.cause
        assert documents[row.document][row.effect_start : row.effect_end] == row.effect
    graph = claim_graph(claims)
    assert len(graph) == 2 and graph.number_of_edges() == 2
    assert graph.edges["The floods", "Debt"] == {"weight": 2, "documents": 1, "rows": [0, 1]}
    assert len(draw_claims(graph).texts) == 2
    left, right = draw_claims(graph, positions={"The floods": (0, 0), "Debt": (1, 0)}).texts
    assert left.get_position()[0] < right.get_position()[0]
    with pytest.raises(InputError, match="Debt"):
        draw_claims(graph, positions={"The floods": (0, 0)})
    assert not claim_graph(claims.assign(cause="This"))
    assert not claim_graph(extract_claims([]))
    with pytest.raises(InputError, match="no claims"):
        draw_claims(claim_graph(claims[:0]))


def test_the_town_s_reports_count_what_the_patrol_saw():
    days = town_world().sample(400)
    log = write_log(days)
    claims = extract_claims(log["text"], pairs=log["pairs"])
    assert len(claims) == (days.sum(axis=1) - 1).clip(lower=0).sum()
    assert all(days.at[row.document, row.cause.lower()] for row in claims.itertuples())


@pytest.fixture(scope="module")
def encoder():
    return load_model("stand-in", "text", "cpu", torch.float32)


TEXTS = ["Rain gave floods.", "Debt from war gave riots.", "大雨导致洪水。", "All is calm.", ""]
PAIRS = [[((0, 4), (10, 16))], [((0, 4), (19, 24)), ((10, 13), (0, 4))], [((0, 2), (4, 6))], [], []]
QUICK = {"min_steps": 40, "device": "cpu"}


@pytest.fixture(scope="module")
def fitted(encoder):
    return CauseEffectTagger(encoder, **QUICK).fit(TEXTS, PAIRS)


def test_the_tagger_learns_and_finds_offsets_in_a_long_document(fitted):
    assert fitted.predict(TEXTS) == PAIRS and fitted.score(TEXTS, PAIRS) == 1
    claims = extract_claims({"long": "All is calm. Rain gave floods.\n" * 50}, fitted)
    assert claims["cause_start"].tolist() == list(range(13, 1550, 31))
    assert set(claims["effect"]) == {"floods"}
    assert fitted.predict([]) == [] and fitted.predict(["", " "]) == [[], []]


def test_training_on_documents_equals_training_on_their_sentences(fitted, encoder):
    starts = np.cumsum([0, *(len(text) + 1 for text in TEXTS)])
    pairs = [np.add(pair, start) for row, start in zip(PAIRS, starts, strict=False) for pair in row]
    across, overlapping = ((0, 4), (18, 22)), ((5, 9), (10, 14))
    state = torch.get_rng_state()
    whole = clone(fitted).fit([" ".join(TEXTS)], [[*pairs, across, overlapping]])
    assert whole.left_out_ == [(0, across), (0, overlapping)]
    assert torch.equal(whole.tagger_.head_.out.weight, fitted.tagger_.head_.out.weight)
    assert torch.equal(state, torch.get_rng_state())


def test_pairs_across_sentences(encoder):
    texts, pairs = ["Rain fell. Roads shut."], [[((0, 9), (11, 21))]]
    with pytest.raises(InputError, match="split=False"):
        CauseEffectTagger(encoder, **QUICK).fit(texts, pairs)
    assert (
        CauseEffectTagger(encoder, split=False, **QUICK).fit(texts, pairs).predict(texts) == pairs
    )


def test_the_core_scheme_with_a_fine_tuned_encoder(encoder):
    texts, pairs = ["Heavy rain gave loss of power."], [[((0, 10), (16, 29))]]
    before = [weight.clone() for weight in encoder.network.parameters()]
    tagger = CauseEffectTagger(encoder, scheme="core", fine_tune=True, **QUICK).fit(texts, pairs)
    assert spelled(texts[0], tagger.predict(texts)[0]) == {("rain", "loss")}
    assert tagger.score(texts, pairs) == 1
    assert all(map(torch.equal, before, encoder.network.parameters()))


def test_saving(tmp_path):
    tagger = CauseEffectTagger("stand-in", **QUICK).fit(TEXTS, PAIRS)
    tagger.save(tmp_path / "model")
    loaded = CauseEffectTagger.load(tagger.save(tmp_path / "model"), "cpu")
    assert loaded.get_params() == tagger.get_params()
    assert torch.equal(loaded.tagger_.crf_.weights, tagger.tagger_.crf_.weights)
    assert torch.equal(loaded.tagger_.head_.spread, tagger.tagger_.head_.spread)
    others = write_claims(20)["text"]
    assert loaded.predict(others) == tagger.predict(others)


def test_a_recurrent_tagger_reads_empty_texts(fitted):
    assert isinstance(fitted.tagger_, Tagger) and fitted.tagger_.predict(["", ""]) == [[], []]


@pytest.mark.parametrize("options", [{"scheme": "word"}, {"head": "lstm"}, {"passes": 0}])
def test_bad_options_are_named(encoder, options):
    with pytest.raises(InputError, match=next(iter(options))):
        CauseEffectTagger(encoder, **options).fit(TEXTS, PAIRS)


def test_nothing_to_learn_and_nothing_learned(encoder):
    with pytest.raises(InputError, match="no pairs"):
        CauseEffectTagger(encoder).fit(["Calm."], [[]])
    with pytest.raises(NotFittedError):
        extract_claims(TEXTS, CauseEffectTagger(encoder))


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu():
    with seeded(0):
        field, logits, tags = CRF(7), torch.randn(9, 7), np.array([1, 2, 0, 3, 0, 5, 6, 6, 0])
    on_cpu = field.loss(logits, tags, [4, 5])
    assert torch.isclose(field.cuda().loss(logits.cuda(), tags, [4, 5]).cpu(), on_cpu, atol=1e-4)
    tagger = CauseEffectTagger("stand-in", min_steps=80, device="cuda").fit(TEXTS, PAIRS)
    assert tagger.predict(TEXTS) == PAIRS
