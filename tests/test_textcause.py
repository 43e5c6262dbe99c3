"""T-boost, matrix adjustment and W-adjust, against direct calculations and on awkward input."""

import copy
import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from scipy.optimize import minimize
from scipy.special import expit

from causalnb import InputError, OverlapError, Tuning, matrix_adjust, refute, t_boost, w_adjust
from causalnb.core.models import load_model
from causalnb.text import top_layers
from causalnb.text.proxies import bag_of_words
from causalnb.text.text_effects import TwoHeads, fit_heads, pu_weights, two_head_loss
from causalnb.text.top_layers import Corpus, TopLayers
from causalnb.text.tuned_effect import tuned_outcomes
from causalnb.worlds.reviews import review_world

TINY = {"model": "stand-in", "device": "cpu"}
SHORT = ["aa a", "zzz zz", "a", "z zzzz z"]


@pytest.fixture
def notes():
    """Very short texts, whose letter confounds a true effect of 1."""
    random = np.random.default_rng(0)
    kind = random.integers(4, size=400)
    t = random.random(400) < 0.25 + 0.5 * (kind % 2)
    y = t + 3 * (kind % 2) + 0.3 * random.normal(size=400)
    return pd.DataFrame({"text": np.array(SHORT)[kind], "t": t, "y": y})


def mixed_population(missed, false_alarms):
    """Unequal strata with effects of 2 and -1, so that the true effect is 1.4."""
    rows = []
    for c, t, proxy in itertools.product("ab", [0, 1], [0, 1]):
        share, treated, base, effect = {"a": (0.8, 0.3, 1, 2), "b": (0.2, 0.9, 5, -1)}[c]
        fires = 1 - missed[c] if t else false_alarms[c]
        weight = share * (treated if t else 1 - treated) * (fires if proxy else 1 - fires)
        rows.append((proxy, base + effect * t, c, weight))
    return [np.array(column) for column in zip(*rows, strict=True)]


def test_matrix_adjustment_is_exact_and_swapping_the_labels_negates_it():
    missed, alarms = {"b": 0.1, "a": 0.3}, {"a": 0.05, "b": 0.2}
    proxy, y, c, weights = mixed_population(missed, alarms)
    assert matrix_adjust(proxy, y, c, missed, alarms, weights) == pytest.approx(1.4)
    assert matrix_adjust(1 - proxy, y, c, alarms, missed, weights) == pytest.approx(-1.4)


@pytest.mark.parametrize(
    "missed, alarms, error, message",
    [
        (0.5, 0.5, InputError, "less than 1"),
        (-0.1, 0.1, InputError, "not negative"),
        ({"a": 0.1}, 0.1, InputError, "'b'"),
        (0.0, 0.6, OverlapError, "'a'"),
    ],
)
def test_impossible_error_rates_are_refused(missed, alarms, error, message):
    proxy, y, c, weights = mixed_population({"a": 0.1, "b": 0.1}, {"a": 0.1, "b": 0.1})
    with pytest.raises(error, match=message):
        matrix_adjust(proxy, y, c, missed, alarms, weights)


@pytest.mark.parametrize("language", ["en", "zh"])
@pytest.mark.parametrize("pu", [False, True])
def test_boosting_never_lowers_a_label_and_finds_missed_praise(language, pu):
    table = review_world(language=language).sample(1000, reveal=True)
    proxy = table["listed"].to_numpy().copy()
    boosted = t_boost(table["text"], proxy, pu=pu)
    assert (proxy == table["listed"]).all() and (boosted >= proxy).all()
    assert (boosted != table["perceived"]).mean() < (proxy != table["perceived"]).mean()


@pytest.mark.parametrize("pu", [False, True])
def test_boosting_matches_a_direct_fit_to_soft_labels(pu):
    table = review_world().sample(300)
    words, proxy = bag_of_words(table["text"]), table["listed"].to_numpy()
    soft, x = proxy.astype(float), np.c_[words.toarray(), np.ones(300)]
    if pu:
        soft[proxy == 0] = pu_weights(words, proxy)
        assert soft[proxy == 0].min() > 0 and soft.max() <= 1

    def loss(w):
        penalty = 0.00077 * np.r_[w[:-1], 0]
        value = np.mean(np.logaddexp(0, x @ w) - soft * (x @ w)) + penalty @ w / 2
        return value, x.T @ (expit(x @ w) - soft) / 300 + penalty

    chance = expit(x @ minimize(loss, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B").x)
    z = (chance - chance[proxy == 0].mean()) / chance[proxy == 0].std()
    clear = (proxy == 0) & (abs(z - 0.22) > 0.05)
    assert (t_boost(table["text"], proxy, pu=pu)[clear] == (z[clear] > 0.22)).all()


def test_pu_weights_stay_probabilities_when_a_zero_looks_like_the_surest_one():
    texts = ["superb"] * 60 + ["plain"] * 140
    proxy = np.r_[np.ones(59), 0, np.ones(30), np.zeros(110)].astype(int)
    weights = pu_weights(bag_of_words(texts), proxy)
    assert weights[0] == 1 and weights[1:].max() < 0.5


def test_identical_zeros_are_left_alone():
    proxy = np.repeat([1, 0], 20)
    assert (t_boost(["good"] * 20 + ["bad"] * 20, proxy) == proxy).all()


@pytest.mark.parametrize(
    "texts, proxy, message",
    [
        ("one text", [0, 1], "list"),
        (["a", None] * 10, [0, 1] * 10, "positions 1, 3"),
        (["a"] * 20, [0, 1] * 9, "20 values"),
        (["a"] * 20, [0, 2] * 10, "only 0 and 1"),
        (["a"] * 20, [1] * 19 + [0], "at least 5"),
        (["?!"] * 20, [0, 1] * 10, "no words"),
    ],
)
def test_boosting_refuses_bad_input(texts, proxy, message):
    with pytest.raises(InputError, match=message):
        t_boost(texts, proxy)


def random_encoder(family):
    tokenizer = load_model("stand-in", "text", "cpu").tokenizer
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, **sizes
    )
    return transformers.AutoModel.from_config(config).eval(), tokenizer


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "roberta", "electra", "mpnet", "deberta-v2", "modernbert"]
)
def test_replayed_layers_give_what_the_whole_encoder_gives(family, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    network, tokenizer = random_encoder(family)
    alone = [network(**tokenizer(text, return_tensors="pt"))[0][0].mean(0) for text in SHORT]
    for layers, limit in [(0, 2**30), (1, 2**30), (2, 0), ("all", 2**30)]:
        monkeypatch.setattr(top_layers, "MAX_STORED_BYTES", limit)
        corpus = Corpus(SHORT, (network, tokenizer), layers=layers, device="cpu")
        assert (corpus.stored is not None) == (layers in (0, 1))
        means, _ = TopLayers(corpus).eval()(torch.arange(4))
        assert torch.allclose(means, torch.stack(alone), atol=1e-4)


def test_shared_layers_can_only_be_trained_whole():
    with pytest.raises(InputError, match="layers='all'"):
        Corpus(SHORT, random_encoder("albert"), device="cpu")


@pytest.mark.parametrize("layers", [1, "all"])
def test_only_a_copy_of_the_chosen_layers_is_trained(layers):
    corpus = Corpus(SHORT * 4, layers=layers, **TINY)
    before = {k: v.clone() for k, v in corpus.model.network.state_dict().items()}
    arm = torch.arange(16) % 2
    tensors = [torch.arange(16), torch.empty(16, 0), arm, torch.arange(16.0)]
    after = fit_heads(corpus, tensors, False, Tuning()).encoder.network.state_dict()
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed and all("layer.1." in name for name in changed) == (layers == 1)
    assert all(v.equal(before[k]) for k, v in corpus.model.network.state_dict().items())


def test_the_loss_is_each_arm_s_mean_error_plus_the_masked_word_s():
    corpus = Corpus(SHORT, **TINY)
    assert ((corpus.ids[0] != corpus.ids[1]).sum(1) == 1).all()
    assert (corpus.gaps < corpus.lengths).all()
    network = TwoHeads(corpus, 0, torch.tensor([1.0, 5.0])).eval()
    rows, none, arm = torch.arange(4), torch.empty(4, 0), torch.tensor([0, 1, 1, 1])
    batch = rows, none, arm, torch.tensor([3.0, 5, 6, 8]), corpus.hidden_words
    _, treatment, words = network(rows, none, masked=True)
    expected = (
        0.1 * (2**2 + (0 + 1 + 3**2) / 3)
        - 0.5 * (treatment * (2 * arm - 1)).sigmoid().log().mean()
        - words.log_softmax(1)[rows, corpus.hidden_words].mean()
    )
    found = two_head_loss(network, *batch, binary=False, tuning=Tuning(treatment_weight=0.5))
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)


def test_a_row_s_own_outcome_does_not_reach_its_prediction(notes):
    corpus, y = Corpus(notes["text"], **TINY), (notes["y"] > 2).to_numpy().copy()
    before = tuned_outcomes(corpus, notes["t"], y, tuning=Tuning(epochs=1))
    y[0] = ~y[0]
    after = tuned_outcomes(corpus, notes["t"], y, tuning=Tuning(epochs=1))
    assert (before[0] == after[0]).all() and (before != after).any()
    assert ((before > 0) & (before < 1)).all()


def test_it_removes_confounding_that_the_text_reveals(notes):
    estimate = w_adjust(notes, "text", "t", "y", tuning=Tuning(epochs=8), **TINY)
    assert abs(estimate.plug_in - 1) < (estimate.naive - 1) / 3
    assert abs(estimate.value - 1) < 4 * estimate.se < 0.2
    swapped = estimate.refit(notes, treated=False, control=True)
    assert abs(swapped.value + 1) < 0.2 and swapped.plug_in < 0


def test_a_user_s_table_is_left_alone_and_the_answer_is_repeatable(notes, monkeypatch, tmp_path):
    table = notes.assign(
        t=notes["t"].map({True: "Yes", False: "no"}),
        q0=np.tile(list("abcd"), 100),
        label=pd.date_range("2020", periods=400),
    ).rename(columns={"y": 7})
    table.index = ["same"] * 400
    original, state = table.copy(), torch.get_rng_state()
    options = {"confounders": ["q0", "label"], "tuning": Tuning(epochs=1), "max_tokens": 5} | TINY
    first = w_adjust(table, "text", "t", 7, **options)
    assert table.equals(original) and torch.get_rng_state().equal(state)
    assert f"{(table['text'].str.len() > 5).sum()} texts were read only to token 5" in repr(first)
    with monkeypatch.context() as patch:
        patch.setattr(top_layers, "_record", None)
        assert w_adjust(table, "text", "t", 7, **options).value == first.value  # from the cache
    monkeypatch.setenv("CAUSALNB_CACHE", str(tmp_path / "empty"))
    assert w_adjust(table, "text", "t", 7, **options).value == first.value
    assert first.refit(table, seed=1).value != first.value


def test_textcause_trains_on_the_boosted_labels():
    table = review_world().sample(200)
    options = {"boost": "pu", "max_tokens": 6, "tuning": Tuning(epochs=1, folds=1)} | TINY
    estimate = w_adjust(table, "text", "listed", "bought", **options)
    assert (estimate.predictions["label"] == t_boost(table["text"], table["listed"])).all()
    assert "relabelled" in repr(estimate)


def test_refute_works(notes):
    estimate = w_adjust(notes[:150], "text", "t", "y", layers=0, tuning=Tuning(epochs=1), **TINY)
    assert len(saved := pickle.dumps(estimate)) < 50_000
    report = refute(pickle.loads(saved), simulations=5)
    assert report.loc["placebo", "passed"] and abs(report.loc["placebo", "estimate"]) < 0.2


@pytest.mark.parametrize(
    "change, message",
    [
        ({"text": "txt"}, "Did you mean 'text'"),
        ({"text": "y"}, "named twice"),
        ({"text": "dose"}, "holds no text"),
        ({"text": "gappy"}, "missing"),
        ({"text": "long"}, "max_tokens=None"),
        ({"treatment": "dose"}, "more than two values"),
        ({"outcome": "flat"}, "nothing to predict"),
        ({"boost": True}, "boost"),
        ({"layers": "top"}, "layers"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"tuning": {"epochs": 2}}, "Tuning"),
    ],
)
def test_w_adjust_refuses_bad_input(notes, change, message):
    table = notes.assign(dose=np.arange(400), flat=2, gappy=notes["text"].shift())
    table["long"] = ["a" * 9000, *notes["text"][1:]]
    with pytest.raises(InputError, match=message):
        w_adjust(table, **{"text": "text", "treatment": "t", "outcome": "y"} | TINY | change)


def test_a_model_that_cannot_read_the_language_is_refused():
    network, _ = load_model("stand-in", "text", "cpu")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good"]
    english = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    with pytest.raises(InputError, match="their language"):
        Corpus(["质量很好"] * 4, (network, english), device="cpu")


@pytest.mark.parametrize("bad", [{"epochs": 0}, {"head_rate": 0}, {"word_weight": float("nan")}])
def test_bad_settings_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Tuning(**bad)


def test_matrix_adjustment_refuses_rows_and_rates_that_it_cannot_match(notes):
    with pytest.raises(InputError, match="different indexes"):
        matrix_adjust(notes["t"], notes["y"].sort_values(), notes["text"], 0.1, 0.1)
    with pytest.raises(InputError, match="which stratum"):
        matrix_adjust(notes["t"], notes["y"], notes["text"], [0, 0.1, 0, 0.1], 0.1)


def test_a_changed_tokenizer_or_configuration_is_not_served_from_the_cache(notes):
    network, tokenizer = copy.deepcopy(load_model("stand-in", "text", "cpu", torch.float32))
    vocabulary = tokenizer.backend_tokenizer.to_str()

    def predict():
        corpus = Corpus(notes["text"][:60], (network, tokenizer), max_tokens=5, device="cpu")
        return tuned_outcomes(corpus, notes["t"][:60], notes["y"][:60], tuning=Tuning(epochs=2))

    first, key = predict(), Corpus(SHORT, (network, tokenizer), device="cpu").key
    assert tokenizer.backend_tokenizer.to_str() == vocabulary
    tokenizer.truncation_side = "left"
    assert (predict() != first).any()
    network.config.is_decoder = True
    assert Corpus(SHORT, (network, tokenizer), device="cpu").key != key


def test_a_model_with_a_head_lends_its_encoder():
    corpus = Corpus(SHORT, load_model("stand-in", "masked", "cpu"), device="cpu")
    assert TopLayers(corpus)(torch.arange(4))[0].shape == (4, corpus.width)


def test_chinese_among_english_is_not_read_as_unknown_tokens():
    network, _ = load_model("stand-in", "text", "cpu")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good"]
    english = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    with pytest.raises(InputError, match="script of 3 of"):
        Corpus(["质量很好"] * 3 + ["good " * 10] * 7, (network, english), device="cpu")


def test_copies_of_a_text_share_a_fold_and_add_no_certainty():
    random = np.random.default_rng(0)
    once = pd.DataFrame({"text": [f"n{i}" for i in range(120)], "t": np.arange(120) % 2})
    once["y"], once["a", "b"] = once["t"] + random.normal(size=120), random.random(120)
    table = pd.concat([once] * 4, ignore_index=True)
    options = {"confounders": [("a", "b")], "layers": 0, "tuning": Tuning(epochs=1)} | TINY
    single, repeated = (w_adjust(rows, "text", "t", "y", **options) for rows in (once, table))
    assert repeated.se == pytest.approx(single.se, rel=0.25)
    assert (
        repeated.trials.adjusted().confounders["fold"].to_numpy().reshape(4, -1).std(0) == 0
    ).all()
    with pytest.raises(InputError, match="3 distinct texts"):
        repeated.refit(table.assign(t=table["text"].isin(["n0", "n1", "n2"])))


@pytest.mark.gpu
def test_it_runs_on_cuda(notes):
    estimate = w_adjust(notes, "text", "t", "y", model="stand-in", device="cuda")
    assert abs(estimate.value - 1) < 0.2


def test_boosting_refuses_misaligned_columns_and_a_missing_threshold():
    table = review_world().sample(100)
    with pytest.raises(InputError, match="different indexes"):
        t_boost(table["text"], table["listed"][::-1])
    with pytest.raises(InputError, match="threshold"):
        t_boost(table["text"], table["listed"], threshold=np.nan)
