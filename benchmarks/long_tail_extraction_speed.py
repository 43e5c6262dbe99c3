"""Trees, and long-tailed extraction

The sentences are the English Web Treebank's, and the entities are its proper nouns. CFIE's own code needs CUDA and does not install as a package. So the plain version is the same network on torch's bidirectional GRU, trained on shuffled batches of 32 sentences, which runs each sentence's counterfactual passes as one batch. It shares our word vectors, and both start with an empty cache. Both train for two epochs, far fewer than the default, so the smaller fit's F1 says little. Beside a pass for each word, the target is 10x. spaCy trains its small tagger and parser for the same epochs, and pyconll is also made to find each word's offsets.

`fit` and `predict` are under 2x where the word vectors, which both sides compute, take most of the time. To parse, `TreeParser` runs a pretrained transformer on every distinct word, where spaCy looks words up in a hash table. `read_conllu` also checks the ids, and that the heads form a tree.
"""

import gc
from functools import partial
from io import BytesIO

import numpy as np
import pandas as pd
import torch
import transformers
from matplotlib import pyplot as plt
from seqeval.metrics import classification_report
from tagging_peers import SPACY, peer_timing, pyconll_trees, spacy_parsers
from timing import cold, compare, gap, measure, row, same, section
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from causalnb import (
    LongTailExtractor,
    Span,
    Tree,
    TreeParser,
    datasets,
    draw_tree,
    read_conllu,
    tail_scores,
)
from causalnb.core.devices import seeded
from causalnb.core.models import load_model
from causalnb.language.spans import span_f1, to_bio
from causalnb.language.tree_sources import as_trees
from causalnb.text.extraction_network import ExtractionNetwork
from causalnb.text.extraction_targets import decode_labels, encode_labels, find_targets
from causalnb.text.long_tail_extraction import fusion_loss, main_effect, one_hop
from causalnb.text.tree_encoder import Sentences, read_sentences

EPOCHS = 2
CPU = torch.device("cpu")


def read(extractor: LongTailExtractor, trees: list[Tree]) -> Sentences:
    model = load_model(extractor.model, "text", CPU)
    return read_sentences(trees, extractor.tags_, model, False, CPU)


def ours(extractor: LongTailExtractor, trees: list[Tree], sentences: Sentences) -> Tensor:
    targets = find_targets(trees, None)
    masks = one_hop(sentences.heads, targets.members(sentences.lengths))
    logits = extractor.network_.logits(sentences, targets.anchors(sentences.lengths), masks)
    return main_effect(logits.factual, logits.masked, extractor.alpha_)


@torch.no_grad()
def plain(
    extractor: LongTailExtractor, trees: list[Tree], sentences: Sentences, together: bool = True
) -> Tensor:
    encoder, sizes = extractor.network_.encoder, sentences.lengths.tolist()
    reader = nn.GRU(extractor.width, extractor.width, bidirectional=True, batch_first=True)
    backward = {f"{name}_reverse": w for name, w in encoder.reader.back.state_dict().items()}
    reader.load_state_dict(encoder.reader.ahead.state_dict() | backward)
    parts = (part.split(sizes) for part in encoder.parts(sentences, encoder.embed(sentences)))
    factual, masked = [], []
    for tree, own, above, arcs in zip(trees, *parts, strict=True):
        heads, words = torch.tensor(tree.heads), torch.arange(len(own))
        kept = (heads[:, None] != words) & (heads != words[:, None])
        copies = own * kept[..., None] + above * kept[:, heads, None] + arcs
        factual.append(reader(own + above + arcs)[0])
        if together:
            masked.append(reader(copies)[0][words, words])
        else:
            masked.append(torch.stack([reader(copy)[0][i] for i, copy in enumerate(copies)]))
    logits = (extractor.network_.fusion.from_target(torch.cat(x)) for x in (factual, masked))
    return main_effect(*logits, extractor.alpha_)


class PackedGRU(nn.GRU):
    def forward(self, inputs, lengths):
        packed = pack_sequence(inputs.split(lengths.tolist()), enforce_sorted=False)
        return torch.cat(unpack_sequence(super().forward(packed)[0]))


def plain_fit(like: LongTailExtractor, trees: list[Tree], spans: list[list[Span]]) -> nn.Module:
    sentences, targets = read(like, trees), find_targets(trees, None)
    answers, outputs, _ = encode_labels(trees, spans, False)
    with seeded(0):
        tags = list(map(len, like.tags_))
        network = ExtractionNetwork(sentences.vectors.mean(0), tags, len(outputs), 1, like.width)
        network.encoder.reader = PackedGRU(like.width, like.width, bidirectional=True)
        optimizer = torch.optim.AdamW(network.parameters(), 4e-3, fused=True)
        for _ in range(EPOCHS):
            for rows in map(np.asarray, torch.randperm(len(trees)).split(32)):
                batch = sentences.take(rows)
                logits = network(batch, targets.take(rows).anchors(batch.lengths))
                fusion_loss(logits, torch.tensor(answers[targets.of_texts(rows)])).backward()
                optimizer.step()
                optimizer.zero_grad()
    return network.eval()


def spans_of(extractor: LongTailExtractor, trees: list[Tree], logits: Tensor) -> list[list[Span]]:
    chosen = [extractor.outputs_[output] for output in logits.argmax(1).tolist()]
    return decode_labels(trees, None, chosen, extractor.classes_)


def names(tree: Tree) -> list[Span]:
    return [Span(*at, tag) for at, tag in zip(tree.words, tree.pos, strict=True) if tag == "PROPN"]


def sized(trees: list[Tree]) -> str:
    return f"{len(trees):,} sentences, {sum(len(tree.words) for tree in trees):,} words"


def extractor_fit(trees: list[Tree], test: list[Tree]) -> LongTailExtractor:
    extractor = LongTailExtractor(alpha=1.2, epochs=EPOCHS, device="cpu")
    spans = list(map(names, trees))

    def accuracy(_, network):
        sentences = read(extractor, test)
        words = np.arange(len(sentences.forms))[:, None]
        both = (each(sentences, words)[0] for each in (extractor.network_, network))
        scores = (span_f1(map(names, test), spans_of(extractor, test, logits)) for logits in both)
        return "F1 {:.2f} against {:.2f}".format(*scores)

    fit, peer = partial(extractor.fit, trees, spans), partial(plain_fit, extractor, trees, spans)
    call = "`LongTailExtractor`.fit"
    compare(
        call, sized(trees), cold(fit), {"torch": cold(peer)}, accuracy, warm_up=len(trees) < 200
    )
    return extractor


def extractor_predict(extractor: LongTailExtractor, trees: list[Tree]) -> None:
    def peer():
        return spans_of(extractor, trees, plain(extractor, trees, read(extractor, trees)))

    call, predict = "`LongTailExtractor`.predict", cold(partial(extractor.predict, trees))
    compare(call, sized(trees), predict, {"torch": cold(peer)}, same, warm_up=len(trees) < 100)


def passes(extractor: LongTailExtractor, trees: list[Tree]) -> None:
    given = extractor, trees, cold(partial(read, extractor, trees))()
    for name, together in [("torch", True), ("a pass for each word", False)]:
        peers, call = {name: partial(plain, *given, together)}, partial(ours, *given)
        compare("its network passes alone", sized(trees), call, peers, warm_up=len(trees) < 100)


def parsers(trainings: list[list[Tree]], tests: list[list[Tree]]) -> None:
    def listed(parts):
        return [[[t.forms, t.heads, t.dependencies, t.pos] for t in trees] for trees in parts]

    def accuracy(gold, found, theirs):
        true = np.concatenate([tree.heads for tree in gold])
        both = [tree.heads for tree in found], theirs.result
        return "UAS {:.2f} against {:.2f}".format(
            *(np.mean(np.concatenate(h) == true) for h in both)
        )

    timings = iter(peer_timing(SPACY, spacy_parsers, listed(trainings), listed(tests), EPOCHS))
    parser = TreeParser(epochs=EPOCHS, device="cpu")
    for trees in trainings:
        mine, theirs = measure(cold(partial(parser.fit, trees)), warm_up=False), next(timings)
        note = accuracy(tests[0], parser.parse(tests[0]), theirs)
        row("`TreeParser`.fit", sized(trees), mine, "spaCy", theirs, note)
    for trees in tests:
        mine, theirs = measure(cold(partial(parser.parse, trees)), warm_up=False), next(timings)
        note = accuracy(trees, mine.result, theirs)
        row("`TreeParser`.parse", sized(trees), mine, "spaCy", theirs, note)


def as_conllu(tree: Tree) -> str:
    words = enumerate(zip(tree.forms, tree.pos, tree.heads, tree.dependencies, strict=True), 1)
    lines = (f"{n}\t{w}\t{w}\t{pos}\t_\t_\t{h + 1}\t{arc}\t_\t_\n" for n, (w, pos, h, arc) in words)
    return f"# text = {tree.text}\n{''.join(lines)}\n"


def reading(parts: list[list[Tree]]) -> None:
    sources = ["".join(map(as_conllu, trees)) for trees in parts]
    for source, theirs in zip(sources, peer_timing(SPACY, pyconll_trees, sources), strict=True):
        mine = measure(partial(read_conllu, source))
        found = [
            [[*map(list, t.words)], [*t.heads], [*t.dependencies], [*t.pos]] for t in mine.result
        ]
        row(
            "`read_conllu`", sized(mine.result), mine, "pyconll", theirs, same(found, theirs.result)
        )


def scores(trees: list[Tree]) -> None:
    """Each noun is a span, labelled by its arc, and a third of the guesses are the commonest."""
    words = (zip(t.words, t.dependencies, t.pos, strict=True) for t in trees)
    gold = [[Span(*at, arc) for at, arc, pos in each if pos == "NOUN"] for each in words]
    found = [[s if s.start % 3 else s._replace(label="obj") for s in spans] for spans in gold]
    counts = pd.Series([span.label for spans in gold for span in spans]).value_counts()
    tags = [list(map(to_bio, (tree.words for tree in trees), side)) for side in (gold, found)]

    def peer():
        table = pd.DataFrame(classification_report(*tags, output_dict=True, zero_division=0)).T
        table = table.loc[counts.index, ["recall", "f1-score"]]
        return table.mean(), table.groupby(pd.cut(counts, [0, 19, 100, np.inf])).mean()

    compare(
        "`tail_scores`",
        sized(trees),
        partial(tail_scores, gold, found, counts.to_dict()),
        {"seqeval": peer},
        lambda a, b: gap(a.iloc[0, 1:], b[0]),
    )


def drawing(tree: Tree) -> None:
    def draw():
        (axes := draw_tree(tree)).figure.savefig(BytesIO(), format="png")
        plt.close(axes.figure)
        return len(axes.texts)

    mine, wanted = measure(draw), 2 * len(tree.words) - 1
    note = f"{mine.result} of {wanted} labels"
    row("`draw_tree`", f"{len(tree.words)} words, as PNG", mine, "", None, note)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    gc.freeze()  # or a sweep of torch's objects is charged to whichever call it falls in
    section(__doc__)
    treebank = datasets.load("ud-english-ewt")
    dev, test = as_trees(treebank["dev"]), as_trees(treebank["test"])
    LongTailExtractor(epochs=1, device="cpu").fit(dev[:5], map(names, dev[:5]))  # loads the model
    for trees in (dev[1::20], dev[1::2]):
        extractor = extractor_fit(trees, test[7::20])
    for trees in (test[3::400], test):
        extractor_predict(extractor, trees)
    for trees in (test[3::400], test[3::5]):
        passes(extractor, trees)
    parsers([dev[1::20], dev[1::2]], [test[7::100], test])
    reading([test[7::100], (dev + test) * 3])
    for trees in (test[7::20], dev + test):
        scores(trees)
    for words in (8, 75):
        drawing(min(test, key=lambda tree: abs(len(tree.words) - words)))
