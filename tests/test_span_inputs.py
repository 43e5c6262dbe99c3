"""What a careless user gives to the taggers, the parser and their scores."""

from itertools import permutations, product

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import causalnb
from causalnb import InputError, Tree
from causalnb.core.devices import seeded
from causalnb.core.models import load_model
from causalnb.language.connectives import CAUSE_FIRST, EFFECT_FIRST, has_clue
from causalnb.language.spans import check_spans, cut_words, from_bio, to_bio
from causalnb.language.word_states import word_states
from causalnb.text.claim_scores import pair_counts

TEXTS = pd.Series(["Ada met Bob", "Eve saw Max"])
SPANS = pd.Series([[(0, 3, "who")], [(8, 11, "who")]])
PAIRS = pd.Series([[((0, 3), (8, 11))], []])
TREE = Tree.from_words(["we", "left"], [1, -1])
derandomised = settings(max_examples=40, deadline=None, derandomize=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: causalnb.Tagger("stand-in").fit(TEXTS[::-1], SPANS),
        lambda: causalnb.EntitySwapTagger("stand-in").fit(TEXTS[::-1], SPANS),
        lambda: causalnb.LongTailExtractor(model="stand-in").fit(TEXTS[::-1], SPANS),
        lambda: causalnb.CauseEffectTagger("stand-in").fit(TEXTS[::-1], PAIRS),
        lambda: causalnb.entity_effects(causalnb.Tagger("stand-in"), TEXTS[::-1], SPANS),
        lambda: causalnb.swap_entities(TEXTS[::-1], SPANS),
        lambda: causalnb.Highlights(TEXTS[::-1], SPANS),
        lambda: causalnb.span_scores(SPANS[::-1], SPANS),
        lambda: causalnb.tail_scores(SPANS[::-1], SPANS, {"who": 1}),
        lambda: causalnb.pair_scores(TEXTS, PAIRS[::-1], PAIRS),
        lambda: causalnb.extract_claims(TEXTS[::-1], pairs=PAIRS),
    ],
)
def test_columns_in_different_orders_are_not_paired(call):
    with pytest.raises(InputError, match="different indexes"):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: causalnb.Tagger("stand-in").fit(set(TEXTS), SPANS), "not a set"),
        (lambda: causalnb.span_scores([], []), "no texts"),
        (lambda: causalnb.pair_scores([], [], []), "no texts"),
        (lambda: causalnb.tail_scores([["B-a"]], [["B-a"]], {"a": 1}), "list of spans"),
        (lambda: causalnb.tail_scores(SPANS, [[], np.nan], {"who": 1}), "list of spans"),
        (lambda: causalnb.tail_scores(SPANS, SPANS, {0: 500}), "counts must"),
        (lambda: causalnb.entity_effects(TEXTS, TEXTS, SPANS), "fitted Tagger"),
        (lambda: causalnb.draw_tree([TREE]), "one Tree"),
        (lambda: causalnb.draw_tree(TREE, target=["we"]), "number words"),
        (lambda: causalnb.draw_tree(Tree.from_words(["a"] * 201, [-1] * 201)), "at most 200"),
        (lambda: causalnb.read_conllu("word\ttag\nAda\tB-PER\n"), "not CoNLL-U"),
    ],
)
def test_the_cause_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_an_encoder_that_cannot_read_the_training_words_is_refused():
    vocabulary = {token: i for i, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "we"])}
    sizes = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    with seeded(0):
        network = transformers.BertModel(transformers.BertConfig(vocab_size=5, **sizes))
    model, trees = (
        (network, transformers.BertTokenizer(vocabulary)),
        [Tree.from_words(["喝", "绿茶"], [-1, 0])],
    )
    with pytest.raises(InputError, match="cannot read"):
        causalnb.TreeParser(model).fit(trees)
    with pytest.raises(InputError, match="cannot read"):
        causalnb.LongTailExtractor(model=model).fit(trees, [[(2, 4, "drink")]])


def test_a_repeated_text_is_read_once_and_keeps_its_own_words():
    model, rows = load_model("stand-in", "text", "cpu", torch.float32), []
    texts, words = ["a cat", "no", "a cat", "a cat"], [[(0, 1)], [(0, 2)], [(2, 5)], [(0, 1)]]
    table = model.network.get_input_embeddings()
    with table.register_forward_hook(lambda _, __, output: rows.append(len(output))):
        together = word_states(texts, model, words=words, cache=False)
    assert sum(rows) == 3
    for text, cut, states in zip(texts, words, together, strict=True):
        assert np.allclose(states, word_states([text], model, words=[cut], cache=False), atol=1e-5)


def test_due_to_which_looks_back_for_its_cause():
    claims = causalnb.extract_claims(["Boats stayed in port, due to which prices rose."])
    assert claims[["cause", "effect"]].values.tolist() == [["Boats stayed in port", "prices rose"]]
    for phrase in (*CAUSE_FIRST, *EFFECT_FIRST):
        assert has_clue(f"Heat,  {phrase.upper()} thirst".replace(" ", "\n")), phrase


@derandomised
@given(st.text("aé北 .\n👩", min_size=1, max_size=30), st.randoms(use_true_random=False))
def test_spans_on_the_edges_of_words_survive_tags(text, random):
    words = cut_words(text)
    edges = sorted(random.sample(range(len(words) + 1), random.randint(0, len(words) + 1)))
    runs = zip(edges, edges[1:], strict=False)
    spans = [(words[a][0], words[b - 1][1], random.choice("xy")) for a, b in runs]
    [checked] = check_spans([text], [spans[::-1]])
    assert from_bio(words, to_bio(words, checked)) == checked == spans


RANGES = st.tuples(st.integers(0, 4), st.integers(1, 2)).map(lambda r: (2 * r[0], 2 * sum(r) - 1))
LINKS = st.sets(st.tuples(RANGES, RANGES), max_size=3)


@derandomised
@given(st.lists(st.tuples(LINKS, LINKS), min_size=1, max_size=4))
def test_pair_counts_equal_a_count_of_each_text_alone(rows):
    def letters(links, side):
        return {at for link in links for at in range(*link[side], 2)}

    def near(one, other):
        return all(letters([one], side) & letters([other], side) for side in (0, 1))

    def tally(found, true):
        return [len(found & true), len(found), len(true)]

    counts = pair_counts(["a b c d e f"] * len(rows), *zip(*rows, strict=True)).tolist()
    for (true, found), counted in zip(rows, counts, strict=True):
        matched = max(sum(map(near, *two)) for two in product(*map(permutations, (found, true))))
        assert counted == [
            tally(found, true),
            [matched, len(found), len(true)],
            *(tally(letters(found, side), letters(true, side)) for side in (0, 1)),
            [bool(found and true), bool(found), bool(true)],
            [found == true, 1, 1],
        ]
