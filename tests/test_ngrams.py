"""Numbered words and BLEU's counts, beside plain splitting and sacreBLEU."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sacrebleu.metrics import BLEU

from causalnb import drop_overlaps
from causalnb.generation.bleu import bleu, bleu_counts
from causalnb.language.ngrams import number_words
from causalnb.language.stems import lower_words

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=40)
TEXTS = st.lists(st.sampled_from("abc"), max_size=9).map(" ".join)


@SEEDED
@given(st.lists(st.text("ab é'.,3\0\n\udce9", max_size=12), max_size=5))
def test_numbered_words_are_those_of_each_whole_text(texts):
    read = number_words(texts, lower_words)
    assert [[read.words[i] for i in row] for row in read.rows()] == [*map(lower_words, texts)]


@SEEDED
@given(st.lists(st.tuples(TEXTS, st.lists(TEXTS.filter(bool), min_size=1, max_size=3)), min_size=1))
def test_each_text_s_counts_are_sacrebleu_s(rows):
    every = [text for text, _ in rows] + [each for _, wanted in rows for each in wanted]
    counts = bleu_counts(number_words(every), [len(wanted) for _, wanted in rows]).tolist()
    for ours, row in zip(counts, rows, strict=True):
        theirs = BLEU(tokenize="none", effective_order=True).sentence_score(*row)
        assert ours == [*theirs.counts, *theirs.totals, theirs.ref_len]
        assert bleu(ours) == pytest.approx(theirs.score)


@SEEDED
@given(st.lists(st.text("ab", min_size=1, max_size=10), max_size=12))
def test_overlaps_are_those_of_sets_of_runs(texts):
    seen, kept = set(), []
    for text in texts:
        runs = {text[at : at + 6] for at in range(max(len(text) - 5, 1))}
        if len(runs & seen) < len(runs) / 2:
            kept.append([*text])
            seen |= runs
    assert drop_overlaps(map(list, texts), threshold=0.5) == kept
