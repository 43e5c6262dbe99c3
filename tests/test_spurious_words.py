"""Context matching, the audit and the robust classifier, with word counts as the encoder for speed."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from causalnb import InputError, RobustWordClassifier, WordJudge, audit_words
from causalnb.text.spurious_words import (
    best_matches,
    matched_effects,
    pair_up,
    removal_path,
    word_groups,
)
from causalnb.text.tallies import count_words
from causalnb.text.word_index import WordIndex, without
from causalnb.text.word_weights import bag_of_words
from causalnb.worlds.namedrops import DOMAINS, namedrop_world, true_word_effects, write_reviews

WORLD = namedrop_world()
REVIEWS = write_reviews(WORLD, 4000)
TEXTS, LABELS, NAMES = REVIEWS["text"], REVIEWS["label"].to_numpy(), DOMAINS["films"].names
INDEX = WordIndex(TEXTS)


def counted(texts):
    return CountVectorizer(token_pattern=r"[a-z]+|\S").fit_transform(texts).toarray()


OPTIONS = {"model": counted, "top": 24}


@pytest.fixture(scope="module")
def audit():
    return audit_words(TEXTS, LABELS, **OPTIONS)


def test_the_world_s_true_effect_agrees_with_swapping_words_in_a_large_sample():
    table = WORLD.sample(300_000, 1)
    rest = ["name", "kind", "remark"]
    has = table["adjective"] == "dull"
    otherwise = table[~has].groupby(rest)["label"].mean().rename("otherwise")
    pairs = table[has].join(otherwise, on=rest)
    truth = true_word_effects(WORLD).loc["dull"]
    assert (pairs["label"] - pairs["otherwise"]).mean() == pytest.approx(truth["effect"], abs=0.01)
    gap = table["label"][has].mean() - table["label"][~has].mean()
    assert gap == pytest.approx(truth["association"], abs=0.01)


@pytest.mark.parametrize("block", [1000, 2**24])
def test_blocked_search_is_brute_force_at_any_scale(block):
    contexts = INDEX.contexts(["marlow", "dull", "never", "witty"], most=60)
    random = np.random.default_rng(0)
    vectors = random.normal(size=(len(contexts), 8))
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = [
        max(
            (j for j, text in enumerate(contexts["text"]) if word not in TEXTS[text].split()),
            key=lambda j, i=i: unit[i] @ unit[j],
        )
        for i, word in enumerate(contexts["word"])
    ]
    scaled = vectors * random.uniform(0.1, 50, (len(vectors), 1))
    assert best_matches(scaled, contexts, INDEX, block)[0].tolist() == expected


def test_no_match_shares_its_text_or_its_word(audit):
    assert (audit.pairs["text"] != audit.pairs["match_text"]).all()
    assert not any(pair.word in TEXTS[pair.match_text].split() for pair in audit.pairs.itertuples())


def test_flipped_labels_negate_effects_and_exact_twins_give_none():
    texts = [f"{name} {tone}" for name in ("ann", "bob") for tone in ["good"] * 7 + ["bad"] * 5]
    index, by_context = WordIndex(texts), np.array([int("good" in text) for text in texts])
    contexts = index.contexts(["ann", "bob"])
    found = best_matches(counted(contexts["context"]), contexts, index)

    def effects(labels):
        return matched_effects(pair_up(contexts, *found, labels, pd.Series(1, index.words)))[
            "effect"
        ]

    by_name = np.array([int("ann" in text) for text in texts])
    assert effects(by_context).tolist() == [0, 0]
    assert effects(by_name).tolist() == [1, -1] == (-effects(1 - by_name)).tolist()


def test_matching_recovers_the_truth_even_from_texts_sorted_by_label(audit):
    ordered = REVIEWS.sort_values("label")
    for found in (audit, audit_words(ordered["text"], ordered["label"], **OPTIONS)):
        errors = found.words["effect"] - true_word_effects(WORLD)["effect"].abs()
        assert (errors.abs() < 3.5 * found.words["se"][errors.index]).all()
        assert len(found.suspects) >= 9 and set(found.suspects) <= set(NAMES)
    assert audit.features.shape == (24, 19) and np.isfinite(audit.features).all(axis=None)


def test_removal_is_zeroing_scikit_learn_s_coefficients():
    pipeline = make_pipeline(CountVectorizer(binary=True, max_df=0.8), LogisticRegression())
    pipeline.fit(TEXTS, LABELS)
    path = removal_path(INDEX, *bag_of_words(INDEX, LABELS), NAMES)
    for name, predicted in zip(NAMES, path[1:], strict=True):
        pipeline[1].coef_[0, pipeline[0].vocabulary_[name]] = 0
        assert (pipeline.predict(TEXTS) == predicted).all()


def test_groups_are_disjoint():
    index = WordIndex(["up", "up", "up down", "down", "neither"], ["up", "down"])
    groups = word_groups(index, np.array([1, 0, 1, 0, 1]), pd.Series({"up": 1, "down": 0}))
    assert groups.to_numpy(int).tolist() == [[1, 0], [0, 1], [0, 0], [1, 0], [0, 0]]


@pytest.mark.parametrize("form", ["pipeline", "function", "one column", "margins"])
def test_deleting_a_word_reads_off_a_black_box_s_coefficient(form):
    model = LinearSVC() if form == "margins" else LogisticRegression()
    pipeline = make_pipeline(CountVectorizer(binary=True), model).fit(TEXTS, LABELS)
    classifier = {
        "function": lambda texts: pipeline.predict_proba(texts),
        "one column": lambda texts: pipeline.predict_proba(texts)[:, 1],
    }.get(form, pipeline)
    words = audit_words(TEXTS, LABELS, classifier, **OPTIONS).words
    coefficients = pd.Series(model.coef_[0], pipeline[0].get_feature_names_out())
    assert set(words.index) == set(coefficients.abs().nlargest(24).index)
    assert np.allclose(words["weight"] * (2 * words["favours"] - 1), coefficients[words.index])


def test_a_confident_classifier_s_weights_are_not_lost_in_its_tiny_probabilities():
    labels = np.arange(200) % 2
    texts = [" ".join(TEXTS[k % 2 == LABELS].sample(20, random_state=k)) for k in range(200)]
    bayes = make_pipeline(CountVectorizer(binary=True), MultinomialNB()).fit(texts, labels)
    bayes[1].feature_log_prob_ *= 10
    assert np.median(bayes.predict_proba(texts).min(1)) < 1e-6
    words = audit_words(texts, labels, bayes, **OPTIONS).words
    exact = pd.Series(np.diff(bayes[1].feature_log_prob_.T)[:, 0], bayes[0].get_feature_names_out())
    assert np.allclose(words["weight"] * (2 * words["favours"] - 1), exact[words.index])


def test_a_classifier_that_answers_only_0_and_1_is_audited():
    def rule(texts):
        return np.array([float("witty" in text) for text in texts])

    words = audit_words(TEXTS[:800], LABELS[:800], rule, **OPTIONS).words
    assert words["weight"][words["weight"] > 0].index.tolist() == ["witty"]
    assert words.at["witty", "favours"] == 1 and np.isfinite(words["weight"]).all()


def test_labels_may_be_a_tensor_and_validation_may_be_one_group():
    texts, labels = TEXTS[:800], LABELS[:800]
    minority = texts[(labels == 1) & REVIEWS["name"][:800].isin(NAMES[6:])]
    validation = minority, [1] * len(minority)
    model = RobustWordClassifier(**OPTIONS).fit(texts, torch.tensor(labels), validation=validation)
    assert model.classes_.tolist() == [0, 1] and set(model.removed_) & set(NAMES[6:])


def test_a_judge_transfers_and_given_labels_win(audit):
    books = write_reviews(namedrop_world("books"), 4000, 1)
    features = audit_words(books["text"], 1 - books["label"], **OPTIONS).features
    judge = WordJudge(features, {w: w not in DOMAINS["books"].names for w in features.index})
    found = audit_words(TEXTS, LABELS, judge=judge, genuine={"Marlow": True}, **OPTIONS)
    assert "marlow" not in found.suspects and len(set(found.suspects) ^ set(NAMES)) <= 3


def test_the_classifier_follows_its_validation_data_and_survives_saving(tmp_path):
    words = np.array(["bad", "good"])
    shifted = write_reviews(namedrop_world(loyalty=0.5), 1000, 1)
    validation = shifted["text"], words[shifted["label"]]
    model = clone(RobustWordClassifier(**OPTIONS)).fit(TEXTS, words[LABELS], validation=validation)
    assert set(model.removed_) == set(NAMES) and not model.weights_.loc[NAMES].any(axis=None)
    model.save(tmp_path)
    loaded, odd = RobustWordClassifier.load(tmp_path), ["", "😀 好", "DULL " * 5000, "witty!"]
    assert loaded.predict_proba(odd) == pytest.approx(model.predict_proba(odd))
    assert loaded.predict(odd)[2:].tolist() == ["bad", "good"] and loaded.predict([]).size == 0


def test_chinese_names_are_found_and_three_classes_work():
    random, texts, labels = np.random.default_rng(0), [], []
    for tone in random.integers(3, size=1500):
        name = "张李王"[tone if random.random() < 0.7 else random.integers(3)]
        texts.append(f"{name}，片子{'好差平'[tone]}😀")
        labels.append(["up", "down", "flat"][tone])
    found = audit_words(texts, labels, model=counted)
    assert set(found.suspects) == set("张李王")
    assert found.words.loc["好", ["favours", "verdict"]].tolist() == ["up", "kept"]


def test_words_are_deleted_whole_and_windows_count_words():
    assert without("Art, smart ART.", "art") == ", smart ."
    assert without("张导的张导", "张导") == "的"
    index = WordIndex(["a b, c X d -- e f"], ["x"])
    assert index.contexts(["x"], 2).loc[0, ["excerpt", "context"]].tolist() == [
        "b, c X d -- e",
        "b, c d -- e",
    ]


def test_texts_stay_text_in_displays():
    found = audit_words(TEXTS.str.replace("this", "this <b>$"), LABELS, **OPTIONS)
    assert "&lt;b&gt;$" in found._repr_html_() and "<b>" not in found._repr_html_()
    assert len(found.plot().get_yticks()) == 24 and "24 words" in repr(found)


@pytest.mark.parametrize(
    ("texts", "labels", "options", "cause"),
    [
        (TEXTS, LABELS[1:], {}, "4,000 texts, but 3,999 labels"),
        (TEXTS, LABELS * 0, {}, "1 classes"),
        (TEXTS, [None, *LABELS[1:]], {}, "rows 0 are missing"),
        (TEXTS.where(TEXTS.index != 3), LABELS, {}, "rows 3"),
        (["a", "b"], [0, 1], {}, "more texts"),
        (REVIEWS["name"], LABELS, {}, "single word"),
        (TEXTS, LABELS, {"genuine": {"dull": True}}, "at least five"),
        (TEXTS, LABELS, {"genuine": {"dull": "genuine"}}, "True .genuine. or False"),
        (TEXTS, LABELS, {"classifier": LogisticRegression().fit([[0], [1]], [0, 1])}, "raw texts"),
        (TEXTS, LABELS, {"classifier": lambda texts: np.full((len(texts), 2), 3)}, "probabilities"),
    ],
)
def test_bad_input_is_named(texts, labels, options, cause):
    with pytest.raises(InputError, match=cause):
        audit_words(texts, labels, **OPTIONS, **options)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu():
    cpu, cuda = (
        audit_words(TEXTS, LABELS, top=24, model="stand-in", device=device).words["effect"]
        for device in ("cpu", "cuda")
    )
    assert (cpu - cuda).abs().mean() < 0.05


def test_too_few_matches_clear_no_word_and_the_classifier_says_so():
    with pytest.warns(UserWarning, match="none is removed"):
        found = RobustWordClassifier(counted, top=12).fit(TEXTS[:200], LABELS[:200]).audit_
    words = found.words.dropna(subset="effect")
    assert ((words["verdict"] == "kept") == (words["effect"] > 1.96 * words["se"])).all()
    assert (words["verdict"] == "unclear").any() and "cannot tell" in repr(found)


def test_cutting_each_distinct_piece_once_counts_as_scikit_learn_does():
    texts = [*TEXTS[:300], "", "a,a\ta\nb  A", "张三 x张三\ud83d"]
    cut = CountVectorizer(token_pattern=r"\w+")
    counts, words = count_words(texts, cut.build_analyzer())
    assert (counts != cut.fit_transform(texts)).nnz == 0
    assert words == list(cut.get_feature_names_out())


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda judge, a: judge(a.features[:1]), "scaled together"),
        (lambda judge, a: judge(a), "audit's features"),
        (lambda judge, a: judge(a.features.iloc[:, ::-1]), "not the columns"),
        (lambda judge, a: judge(a.features.assign(weight=np.nan)), "missing"),
        (lambda *_: audit_words(TEXTS, LABELS, judge={"dull": True}), "genuine="),
        (lambda *_: audit_words(TEXTS, REVIEWS["label"][::-1]), "different indexes"),
        (lambda *_: audit_words(TEXTS, ["a\ud83d", "b"] * 2000), "half an emoji"),
    ],
)
def test_careless_judging_is_refused(audit, call, message):
    judge = WordJudge(audit.features, {word: word not in NAMES for word in audit.words.index})
    with pytest.raises(InputError, match=message):
        call(judge, audit)
