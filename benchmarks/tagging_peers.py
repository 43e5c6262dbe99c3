"""Times neraug, spaCy and pyconll, each in its own environment. `peer_timing` runs this file."""

import json
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from peers import run_peer
from timing import Timing, measure

SPACY = ["spacy==3.8.21", "pyconll==3.3.1"]
NERAUG = ["neraug==0.1.1", "numpy"]


def peer_timing(requirements, task, *inputs):
    """The timings that a function of this file yields for these inputs."""
    with TemporaryDirectory() as folder:
        (path := Path(folder, "inputs.json")).write_text(json.dumps(inputs))
        timings = run_peer(requirements, Path(__file__), task.__name__, path)
    return [Timing(*timing) for timing in timings]


def neraug_swaps(corpora, swaps):
    from neraug.augmentator import MentionReplacement
    from neraug.scheme import IOB2

    def swap(words, tags):
        augmenter = MentionReplacement(words, tags, IOB2)
        return [augmenter.augment(*row, n=swaps)[0] for row in zip(words, tags, strict=True)]

    for corpus in corpora:
        timing = measure(lambda corpus=corpus: swap(*corpus))
        yield timing._replace(result=len({" ".join(new) for row in timing.result for new in row}))


def displacy_marks(corpora):
    from spacy import displacy

    def render(texts, spans):
        marks = [[{"start": a, "end": b, "label": kind} for a, b, kind in row] for row in spans]
        pages = [{"text": text, "ents": row} for text, row in zip(texts, marks, strict=True)]
        return displacy.render(pages, "ent", manual=True).count("<mark")

    for corpus in corpora:
        yield measure(lambda corpus=corpus: render(*corpus))


def pyconll_trees(sources):
    import pyconll

    def read(source):
        trees = []
        for sentence in pyconll.iter_from_string(source):
            words, text, end, offsets = (
                [w for w in sentence if w.id.isdigit()],
                sentence.text,
                0,
                [],
            )
            for word in words:
                start = text.index(word.form, end)
                offsets.append([start, end := start + len(word.form)])
            labels = [word.deprel for word in words], [word.upos for word in words]
            trees.append([offsets, [int(word.head) - 1 for word in words], *labels])
        return trees

    for source in sources:
        yield measure(lambda source=source: read(source))


def spacy_parsers(trainings, tests, epochs):
    """A fit for each training set, with its UAS on the first test set; then a parse of each test."""
    import spacy
    from spacy.cli.init_config import init_config
    from spacy.tokens import Doc
    from spacy.training import Example

    config = init_config(lang="en", pipeline=["tagger", "parser"], optimize="efficiency")
    config["components"]["parser"]["min_action_freq"] = 1

    def fit(trees):
        spacy.util.fix_random_seed(0)
        nlp, examples = spacy.util.load_model_from_config(config, auto_fill=True), []
        for words, heads, arcs, pos in trees:
            above = [word if head < 0 else head for word, head in enumerate(heads)]
            labels = [arc.replace("root", "ROOT") for arc in arcs]
            gold = Doc(nlp.vocab, words, heads=above, deps=labels, tags=pos)
            examples.append(Example(Doc(nlp.vocab, words), gold))
        optimizer = nlp.initialize(lambda: examples)
        for _ in range(epochs):
            random.shuffle(examples)
            for batch in spacy.util.minibatch(examples, 32):
                nlp.update(batch, sgd=optimizer)
        return nlp

    def parse(nlp, trees):
        parsed = nlp.pipe(Doc(nlp.vocab, tree[0]) for tree in trees)
        return [[-1 if word.head == word else word.head.i for word in row] for row in parsed]

    fit(trainings[0][:10])
    for trees in trainings:
        fitted = measure(lambda trees=trees: fit(trees), warm_up=False)
        yield fitted._replace(result=parse(fitted.result, tests[0]))
    for trees in tests:
        yield measure(lambda trees=trees: parse(fitted.result, trees), warm_up=False)


if __name__ == "__main__":
    print(json.dumps(list(globals()[sys.argv[1]](*json.loads(Path(sys.argv[2]).read_bytes())))))
