"""Visual dialog: the scores, the losses, the world, the network and the estimator."""

import pickle
from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import ndcg_score
from torch.nn import functional

from causalnb import AnswerRanker, InputError, ndcg, reciprocal_rank, relevance_loss
from causalnb.core.devices import seeded
from causalnb.core.models import load_model
from causalnb.vision.dialog_encoding import encode_dialogs, readers
from causalnb.vision.dialog_tables import read_dialogs
from causalnb.vision.dialog_training import choose_epochs
from causalnb.vision.visual_dialog import (
    DialogNetwork,
    HiddenDictionary,
    dense_loss,
    question_type_loss,
)
from causalnb.worlds.scene_dialogs import (
    TASTES,
    chances_by_taste,
    scene_dialogs,
    taste_chances,
    taste_world,
)
from causalnb.worlds.scenes import scene_world

every_loss = pytest.mark.parametrize("kind", ["R0", "R1", "R2", "R3"])
TABLE = scene_dialogs(12, rounds=3, pixels=32)


def ranker(*settings, **options):
    small = {"text_model": "stand-in", "image_model": "stand-in", "pixels": 32, "epochs": 1}
    return AnswerRanker(*settings, **small | {"device": "cpu"} | options)


def scores_of(fitted, table):
    return np.stack(fitted.decision_function(table))


def encoded(table=TABLE, device="cpu"):
    return encode_dialogs(table, "stand-in", "stand-in", device, 32)


def network_for(rounds, history):
    with seeded(0):
        return DialogNetwork(*readers(rounds), history)


def random_case(*shape):
    with seeded(0):
        return 2 * torch.randn(shape).double(), torch.randint(6, shape).double() / 5


def test_the_two_scores_disagree_on_three_candidates():
    orders = [[3, 2, 1], [2, 3, 1]]
    assert ndcg(orders, [[1, 0.5, 0]] * 2) == pytest.approx([1, 0.8597], abs=1e-4)
    assert reciprocal_rank(orders, [1, 1]) == pytest.approx([0.5, 1])


def test_ndcg_equals_scikit_learn_s_with_ties_and_uneven_rounds():
    random = np.random.default_rng(0)
    scores = [random.integers(-3, 3, size) for size in random.integers(2, 30, 60)]
    gains = [np.r_[0.4, random.choice([0, 0, 0.2, 1], len(row) - 1)] for row in scores]
    wanted = [
        ndcg_score([r], [s], k=np.count_nonzero(r)) for s, r in zip(scores, gains, strict=True)
    ]
    assert ndcg(scores, gains) == pytest.approx(wanted)
    assert np.isnan(ndcg([[1, 2]], [[0, 0]])).all()


def test_a_tie_gives_the_mean_reciprocal_rank_over_its_orders():
    scores = np.array([1, 2, 1, 0, 1])
    ranks = [
        sorted(order, key=lambda i: -scores[i]).index(2) + 1 for order in permutations(range(5))
    ]
    assert reciprocal_rank([scores], [2]) == pytest.approx(np.mean(1 / np.array(ranks)))
    assert reciprocal_rank([[0, -np.inf], [1, 2, 3]], [1, 0]) == pytest.approx([1 / 2, 1 / 3])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ndcg([1, 2], [1, 0]), "one list of numbers for each round"),
        (lambda: ndcg([[1, np.nan]], [[1, 0]]), "NaN"),
        (lambda: ndcg([[1, 2]], [[1, 0, 0]]), "for each score"),
        (lambda: ndcg([[1, 2]], [[1, -1]]), "not below 0"),
        (lambda: reciprocal_rank([[1, 2], [1, 2, 3]], [2, 2]), "position"),
        (lambda: relevance_loss(torch.zeros(2, 3), torch.zeros(3)), "one shape"),
        (lambda: relevance_loss(torch.zeros(3), torch.zeros(3), "r1"), "Did you mean 'R1'"),
        (lambda: taste_world(echo=2), "echo"),
        (lambda: scene_dialogs(3, rounds=9), "8 rounds"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


@every_loss
def test_each_loss_and_its_gradient_equal_the_formula_even_when_padded(kind):
    s, r = random_case(15)
    p = s.requires_grad_().sigmoid()
    written = {
        "R0": ((p - r) ** 2).sum(),
        "R1": -(r * (s.exp() / s.exp().sum()).log()).sum(),
        "R2": -((1 + r) * (r * p.log() + (1 - r) * (1 - p).log())).sum(),
        "R3": sum((s[i].exp() + s[r < r[i]].exp().sum()).log() - s[i] for i in range(15) if r[i]),
    }[kind]
    ours = relevance_loss(functional.pad(s, (0, 3), value=-1e4), functional.pad(r, (0, 3)), kind)
    assert torch.isclose(ours, written)
    assert torch.allclose(*(torch.autograd.grad(loss, s)[0] for loss in (ours, written)))


@every_loss
def test_only_r1_and_r3_reduce_to_cross_entropy_and_ignore_a_shift(kind):
    (s, r), competes = random_case(4, 9), kind in ("R1", "R3")
    entropy = functional.cross_entropy(s, torch.arange(4), reduction="none")
    assert torch.allclose(relevance_loss(s, torch.eye(9)[:4], kind), entropy) == competes
    assert torch.allclose(relevance_loss(s + 3, r, kind), relevance_loss(s, r, kind)) == competes


@every_loss
def test_huge_scores_and_flat_relevance_give_finite_gradients(kind):
    s, r = random_case(3, 9)
    r[0], r[1] = 0, 1
    s = (500 * s).float().requires_grad_()
    assert torch.autograd.grad(relevance_loss(s, r, kind).sum(), s)[0].isfinite().all()


def test_r1_is_least_where_the_softmax_is_the_normalised_relevance():
    r = torch.tensor([1.0, 0.6, 0.2, 0.4])
    best = r.log().requires_grad_()
    assert torch.autograd.grad(relevance_loss(best, r, "R1"), best)[0].abs().max() < 1e-6


def test_shuffling_a_batch_keeps_each_round_s_loss():
    rounds = encoded()
    network, order = network_for(rounds, "direct"), np.random.default_rng(0).permutation(36)
    for loss in (dense_loss, question_type_loss(rounds, least=2)):
        shuffled = loss(network(rounds[order]), rounds[order])
        assert torch.allclose(shuffled, loss(network(rounds), rounds)[order], atol=1e-4)


def test_the_question_type_loss_equals_a_count_by_hand():
    rounds, s = encoded(), random_case(36, 40)[0].float()
    types = TABLE["question"].str.split().str[:2].str.join(" ")
    counts = TABLE.groupby([types, "answer"]).size()
    liked = [
        [counts.get((t, a), 0) >= 2 for a in o]
        for t, o in zip(types, TABLE["options"], strict=True)
    ]
    rank = (s[:, None] > s[..., None]).sum(-1)
    target = torch.tensor(liked) * torch.where(rank < 10, 1, torch.where(rank < 20, 0.8, 0))
    wanted = 0.4 * functional.cross_entropy(s, rounds.correct) + functional.binary_cross_entropy(
        s.sigmoid(), target
    )
    assert target.any() and torch.isclose(question_type_loss(rounds, 2)(s, rounds).mean(), wanted)


@pytest.mark.parametrize("history", ["direct", "indirect", "none"])
def test_under_principle_1_the_history_acts_only_through_what_is_seen(history):
    rounds = encoded()
    network, other = (
        network_for(rounds, history),
        replace(rounds, history=rounds.history.roll(4, 0)),
    )
    assert torch.equal(network(rounds), network(other)) == (history == "none")
    network.seen = lambda *_: torch.ones(36, 64)
    assert torch.equal(network(rounds), network(other)) == (history != "direct")


def test_the_dictionary_starts_silent_and_is_the_nwgm_of_its_tastes():
    with seeded(0):
        entries, history, options = torch.randn(5, 8), torch.randn(1, 4), torch.randn(7, 4)
        layer = HiddenDictionary(entries, 4)
        assert not layer(history).any()
        torch.nn.init.normal_(layer.out.weight)
    tastes = (layer.lookup.query(history) @ layer.lookup.key(entries).T / 8**0.5).softmax(-1)
    geometric = ((layer.out(entries) @ options.T).softmax(-1) ** tastes.T).prod(0)
    assert torch.allclose(
        (layer(history) @ options.T).softmax(-1), geometric / geometric.sum(), atol=1e-5
    )


def test_the_world_s_chances_match_what_it_samples():
    world = taste_world()
    table = scene_dialogs(2000, world, pixels=16, seed=1)
    said = chances_by_taste(table)[np.arange(len(table)), :, table["correct"]]
    tastes = table[["taste"]].to_numpy() == np.array(TASTES)
    assert np.array_equal(said > 0, tastes) and np.mean(said[tastes] == 0.7) == pytest.approx(
        0.7, abs=0.02
    )
    for given, columns in [
        (["history", "question"], ["previous", "wording"]),
        (["history"], ["previous"]),
        (["question"], ["wording"]),
        ([], ["round"]),
    ]:
        errors = pd.DataFrame(tastes - taste_chances(table, world, given))
        cells = errors.groupby([table[name] for name in columns], dropna=False)
        assert (cells.mean().abs().max(axis=1) < 2 / np.sqrt(cells.size())).all()


def test_the_world_s_answers_are_true_of_its_scenes():
    table, scenes = scene_dialogs(60, rounds=8, pixels=16, seed=2), scene_world().sample(60, 2)
    assert len(table) == 480
    for row in table.itertuples():
        scene, asked = scenes.loc[row.dialog], row.question.replace(",", "?").split("?")[0]
        if row.round == 1:
            it = row.caption.removesuffix(" in it").split()[-1]
        if row.kind == "presence":
            it = asked.split()[-1]
            assert row.fact == ("yes" if scene[it] else "no")
        else:
            assert row.fact == scene["place" if row.kind == "place" else f"{it}_colour"]
        assert len(set(row.options)) == 40
        assert np.sort(row.relevance)[-7:] == pytest.approx(
            np.array([0, 6, 9, 14, 15, 21, 35]) / 35
        )


def test_a_history_is_the_earlier_rounds_latest_first_and_then_the_caption():
    rows = [(d, n, f"q{d}{n}", [f"a{d}{n}", "x"], 0, f"c{d}") for d in "AB" for n in range(12)]
    columns = ["dialog", "round", "question", "options", "correct", "caption"]
    table = pd.DataFrame(rows, columns=columns).sample(frac=1, random_state=0)
    read = read_dialogs(table)
    for (d, n), history in zip(table[["dialog", "round"]].to_numpy(), read.history, strict=True):
        earlier = [[f"q{d}{k}", f"a{d}{k}"] for k in reversed(range(n))][:9]
        assert [[read.texts[i] for i in turn] for turn in history if turn[0]] == [
            *earlier,
            [f"c{d}", ""],
        ]


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("dialog", None, "'r4' has no dialog"),
        ("question", " ", "'r4' has no question"),
        ("question", 3, "'r4': question must be text"),
        ("round", 1, "'r4': each round"),
        ("options", "['yes', 'no']", "'r4': options must be a list"),
        ("options", ["yes", None], "'r4': every option"),
        ("correct", 40, "'r4': correct is 40"),
        ("correct", 1.5, "'r4': correct is 1.5"),
        ("correct", True, "'r4': correct is True"),
        ("answer", "a banana", "count from 0"),
        ("relevance", [1, 0], "'r4': relevance needs"),
        ("relevance", [5] * 40, "'r4': relevance needs"),
        ("caption", "another", "different caption"),
        ("image", "other.png", "different image"),
    ],
)
def test_a_faulty_cell_is_named_by_its_row(column, value, cause):
    table = TABLE.rename(index="r{}".format).astype(object)
    table.at["r4", column] = value
    with pytest.raises(InputError, match=cause):
        ranker().fit(table)


@pytest.mark.parametrize(
    ("estimator", "table", "cause"),
    [
        (ranker(), TABLE[:0], "one row for each round"),
        (ranker(), TABLE.rename(columns={"options": "Options"}), "Did you mean 'Options'"),
        (ranker(), TABLE.drop(columns=["answer", "correct"]), "No round has a chosen option"),
        (
            ranker(),
            TABLE.assign(image=TABLE["image"].where(TABLE["dialog"] != 5)),
            "Dialog 5 has no image",
        ),
        (ranker(), TABLE.assign(image="missing.png"), "missing.png"),
        (ranker(adjustment="relevance"), TABLE.drop(columns="relevance"), "No round has relevance"),
        (ranker("P1"), TABLE, "Unknown history"),
        (ranker(answer_weight=-1), TABLE, "answer_weight"),
        (ranker(epochs=0), TABLE, "epochs"),
    ],
)
def test_bad_tables_and_settings_are_refused(estimator, table, cause):
    with pytest.raises(InputError, match=cause):
        estimator.fit(table)
    with pytest.raises(NotFittedError):
        estimator.predict(TABLE)


def test_ratings_overrule_the_annotator_unless_the_answer_outweighs_them():
    table = pd.DataFrame({"dialog": range(60), "question": "is it red?", "answer": "yep"}).assign(
        options=[["no", "yep", "yes"]] * 60, relevance=[[0, 0.2, 1]] * 60
    )
    fits = [ranker(adjustment="none"), ranker(answer_weight=0), ranker(answer_weight=20)]
    assert [fit.fit(table).predict(table)[0] for fit in fits] == ["yep", "yes", "yep"]
    assert fits[1].evaluate(table)["value"].to_dict() == pytest.approx({"NDCG": 1, "MRR": 0.5})


def test_a_few_rated_rounds_do_not_undo_what_the_others_taught():
    table = scene_dialogs(300, rounds=2, pixels=16).drop(columns="image")
    known, held = table[:400], table[400:]
    known = known.assign(relevance=known["relevance"].where(known["dialog"] < 8))
    without, default = (
        ranker(adjustment=stage, epochs=5).fit(known).evaluate(held)["value"]
        for stage in ("none", "auto")
    )
    assert (default > without - 0.03).all() and not default.equals(without)


def test_a_round_of_zeros_is_not_rated():
    assert ranker().fit(TABLE.assign(relevance=0 * TABLE["relevance"])).adjustment_ == "none"


def test_the_order_of_the_options_gives_nothing_away():
    table = TABLE.drop(columns=["image", "correct", "relevance"])
    pairs = zip(table["options"], table["answer"], strict=True)
    telling = table.assign(options=[sorted(o, key=answer.__ne__) for o, answer in pairs])
    fitted = ranker().fit(telling)
    assert fitted.score(telling) == pytest.approx(fitted.score(table), abs=0.01)
    for weight in fitted.network_.parameters():  # now every option ties
        weight.detach().zero_()
    assert fitted.predict(telling).equals(fitted.predict(table))
    assert fitted.score(telling) == pytest.approx(np.mean(1 / np.arange(1, 41)))


def test_a_ranker_that_looks_at_captions_asks_for_them():
    fitted = ranker().fit(TABLE.drop(columns="image"))
    with pytest.raises(InputError, match="fitted with captions"):
        fitted.predict(TABLE.drop(columns="caption"))


def test_it_learns_from_pictures_in_files_and_from_the_history(tmp_path):
    rows = []
    for dialog in range(48):
        paint, pet = ["red", "blue"][dialog % 2], ["cat", "horse"][dialog // 2 % 2]
        Image.new("RGBA", (20 + dialog, 31), paint).save(path := tmp_path / f"{dialog}.png")
        rows += [
            (f"d{dialog}", path, "which pet?", None, pet),
            (f"d{dialog}", None, "say it again", ["cat", "horse", "red"], pet),
            (f"d{dialog}", None, "what colour?", ["red", "blue"], paint),
        ]
    table = pd.DataFrame(rows, columns=["dialog", "image", "question", "options", "answer"])
    fitted, held = ranker(epochs=12).fit(table[:120]), table[120:]
    assert fitted.predict(held).fillna(held["answer"]).equals(held["answer"])
    assert fitted.predict(held).isna().tolist() == [True, False, False] * 8
    assert list(map(len, fitted.decision_function(held))) == [0, 3, 2] * 8
    assert fitted.evaluate(held)["rounds"].tolist() == [0, 16] and fitted.score(held) == 1
    with pytest.raises(InputError, match="fitted with images"):
        fitted.predict(held.drop(columns="image"))


def test_a_round_s_scores_ignore_its_own_answer_and_other_dialogs():
    exact = load_model("stand-in", "text", "cpu", torch.float32)
    table = TABLE.drop(columns=["image", "correct", "relevance"])
    fitted = ranker(text_model=tuple(exact)).fit(table)
    alone = table[3:5].assign(answer=[table["answer"][3], None])
    assert np.allclose(scores_of(fitted, alone), scores_of(fitted, table)[3:5], atol=1e-3)


def test_fitting_is_repeatable_and_touches_nothing():
    table, state = TABLE.copy(), torch.get_rng_state()
    first = ranker(adjustment="dictionary").fit(table)
    assert torch.equal(state, torch.get_rng_state()) and table.equals(TABLE)
    for twin in (clone(first).fit(table), pickle.loads(pickle.dumps(first))):
        assert np.array_equal(scores_of(twin, table), scores_of(first, table))


@pytest.mark.parametrize(
    ("adjustment", "dropped"),
    [("auto", []), ("question_type", ["image"]), ("dictionary", ["image", "caption", "relevance"])],
)
def test_a_saved_ranker_gives_the_same_scores(adjustment, dropped, tmp_path):
    fitted = ranker("indirect", adjustment).fit(table := TABLE.drop(columns=dropped))
    loaded = AnswerRanker.load(fitted.save(tmp_path / "ranker"), "cpu")
    assert np.array_equal(scores_of(loaded, table), scores_of(fitted, table))
    assert (loaded.history, loaded.adjustment, loaded.pixels) == ("indirect", adjustment, 32)


def test_evaluation_uses_the_labelled_rounds_and_counts_a_dialog_once():
    fitted = ranker().fit(TABLE)
    scores, rated = scores_of(fitted, TABLE), TABLE["round"] == 2
    both = fitted.evaluate(TABLE.assign(relevance=TABLE["relevance"].where(rated)))
    ranks = reciprocal_rank(scores, TABLE["correct"]).reshape(12, 3).mean(1)
    assert both["value"].tolist() == pytest.approx(
        [ndcg(scores, TABLE["relevance"])[rated].mean(), ranks.mean()]
    )
    assert both["high"]["MRR"] == pytest.approx(
        ranks.mean() + 2.201 * ranks.std(ddof=1) / 12**0.5, abs=1e-4
    )
    assert both["rounds"].tolist() == [12, 36]


def test_training_is_longer_where_held_out_dialogs_gain_from_it():
    rounds = encoded(scene_dialogs(40, rounds=2, pixels=16).drop(columns="image"))
    network = network_for(rounds, "direct")
    before = network(rounds)
    assert choose_epochs(network, rounds) > 1
    assert torch.equal(before, network(rounds))


@pytest.mark.gpu
@pytest.mark.parametrize("adjustment", ["relevance", "question_type", "dictionary"])
def test_cuda_agrees_with_the_cpu(adjustment):
    rounds = encoded()
    there = replace(rounds, **{name: values.cuda() for name, values in vars(rounds).items()})
    network = ranker(adjustment=adjustment, device="cuda").fit(TABLE).network_
    on_cuda = dense_loss(network(there), there).cpu()
    assert torch.allclose(on_cuda, dense_loss(network.cpu()(rounds), rounds), atol=1e-2)


@pytest.mark.parametrize("kind", ["R0", "R1", "R2", "R3"])
def test_padding_with_minus_infinity_adds_nothing_and_a_wrong_scale_is_refused(kind):
    scores = torch.tensor([0.3, -1.0, -torch.inf], requires_grad=True)
    relevance = torch.tensor([1.0, 0.5, 0.0])
    padded = relevance_loss(scores, relevance, kind)
    padded.backward()
    assert torch.allclose(padded, relevance_loss(scores[:2], relevance[:2], kind))
    assert scores.grad.isfinite().all()
    with pytest.raises(InputError, match="between 0 and 1"):
        relevance_loss(scores, 5 * relevance, kind)


@pytest.mark.parametrize("score", [ndcg, reciprocal_rank])
def test_series_in_different_orders_are_refused(score):
    with pytest.raises(InputError, match="different indexes"):
        score(pd.Series([[1, 0], [0, 1]]), pd.Series([[1, 0], [0, 1]])[::-1])


def test_a_nan_score_gives_no_silent_nan_loss():
    with pytest.raises(InputError, match="NaN"):
        relevance_loss(torch.tensor([torch.nan, 1]), torch.tensor([1, 0]))
