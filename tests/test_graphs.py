from itertools import combinations

import networkx as nx
import numpy as np
import pytest

from causalnb import IdentificationError, InputError, draw_graph, identify
from causalnb.core.graphs import as_graph, hidden_nodes, open_path


def random_dag(random, nodes, density):
    graph = nx.empty_graph(nodes, nx.DiGraph)
    graph.add_edges_from(e for e in combinations(range(nodes), 2) if random.random() < density)
    return graph


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("z -> t; z -> y\n t->y;", {("z", "t"), ("z", "y"), ("t", "y")}),
        ("a, b --> c <- d", {("a", "c"), ("b", "c"), ("d", "c")}),
        ("digraph g { a -> b; }", {("a", "b")}),
        ("pre-tax income ($) -> 体重", {("pre-tax income ($)", "体重")}),
        ('"a; b -> c, d" -> e', {("a; b -> c, d", "e")}),
        ("a <-> b", {("U(a, b)", "a"), ("U(a, b)", "b")}),
    ],
)
def test_text_is_read(text, edges):
    assert set(as_graph(text).edges) == edges


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("a -> ", "Cannot read"),
        ("a -- b", "Cannot read"),
        ('"a -> b', "Cannot read"),
        ("a , " * 500 + "{", "Cannot read"),
        ("a -> b -> a", "cycle: a -> b -> a"),
        (nx.Graph([(1, 2)]), "undirected"),
        (["ab"], "pairs"),
        (3, "pairs"),
        (nx.path_graph(1001, nx.DiGraph), "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_graphs_are_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        as_graph(source)


def test_open_path_agrees_with_networkx():
    random = np.random.default_rng(0)
    for _ in range(500):
        graph = random_dag(random, 8, 0.3)
        start, end, *rest = random.permutation(8).tolist()
        given = set(rest[: random.integers(4)])
        path = open_path(graph, start, end, given)
        assert (path is None) == nx.is_d_separator(graph, start, end, given)
        assert path is None or nx.is_simple_path(graph.to_undirected(), path)


@pytest.mark.parametrize(
    ("graph", "confounders", "mediators"),
    [
        ("z -> t, y; t -> y", "z", ""),
        ("t -> y; t, y -> c", "", ""),
        ("t -> m -> y; z -> t, y", "z", ""),
        ("t -> y; t <-> c; c <-> y", "", ""),
        ("z -> t -> y", "", ""),
        ("t -> y; z -> y", "z", ""),
        ("t -> y; u -> t; u -> z -> y", "z", ""),
        ("t <-> y; t -> m -> y", "", "m"),
        ("t <-> y; t -> m, c -> y", "", "mc"),
        ("t <-> y; t -> m -> y; z -> t, m", "z", "m"),
    ],
)
def test_identification(graph, confounders, mediators):
    assert identify(graph, "t", "y", list("tyzcm")) == (list(confounders), list(mediators))


@pytest.mark.parametrize(
    ("graph", "given", "cause"),
    [
        ("u -> t, y; t -> y", {}, "t <- u -> y is open"),
        ("u -> t, y; t -> m -> y; t -> y", {}, "t <- u -> y is open"),
        ("u -> t, y, m; t -> m -> y", {}, "t <- u -> y is open"),
        ("agee -> t, y; t -> y", {}, "Did you mean 'age'"),
        ("y -> t", {}, "no directed path"),
        ("t -> m -> y", {"confounders": ["m"]}, "descendant"),
        ("t -> y; u -> t, m; v -> m, y", {"confounders": ["m"]}, "t <- u -> m <- v -> y is open"),
        ("t -> m -> y; t -> y", {"mediators": ["m"]}, "t -> y goes around"),
    ],
)
def test_refusals_name_the_path(graph, given, cause):
    with pytest.raises(IdentificationError, match=cause):
        identify(graph, "t", "y", ["t", "y", "m", "age"], **given)


def conditional_mean(joint, outcome, given):
    axes = tuple(a for a in range(joint.ndim) if a not in given)
    return (joint * outcome).sum(axes, keepdims=True) / joint.sum(axes, keepdims=True)


def test_a_double_arrow_is_hidden_even_when_no_columns_are_given():
    with pytest.raises(IdentificationError, match="is open"):
        identify("t <-> y; t -> y", "t", "y")


def test_whatever_is_identified_equals_the_intervention():
    """In random binary networks, by the truncated product and by the chosen formula."""
    random, kinds = np.random.default_rng(0), []
    values = np.indices([2] * 7)
    for _ in range(1500):
        graph = random_dag(random, 7, 0.4)
        t, y = random.integers(1, 4), 6
        observed = [n for n in graph if n in (t, y) or random.random() < (0.3 if n < t else 0.8)]
        try:
            z, m = identify(graph, t, y, observed)
        except IdentificationError:
            continue
        assert set(z + m) <= set(observed) and not set(z) & nx.descendants(graph, t)
        factors = []
        for node in graph:
            parents = tuple(values[p] for p in graph.pred[node])
            heads = random.uniform(0.1, 0.9, [2] * len(parents))[parents]
            factors.append(np.where(values[node], heads, 1 - heads))
        joint = np.prod(factors, axis=0)
        outcome = values[y]
        if m:
            cells = conditional_mean(joint, outcome, [t, *m, *z])
            treated = conditional_mean(joint, values[t], z)
            outcome = treated * cells.take([1], t) + (1 - treated) * cells.take([0], t)
        formula = (joint * conditional_mean(joint, outcome, [t, *z]).take([1], t)).sum()
        assert formula == pytest.approx((joint / factors[t] * values[t] * values[y]).sum())
        kinds.append(bool(m))
    assert kinds.count(True) > 10 and kinds.count(False) > 100


def test_drawing_shows_every_node_as_plain_text():
    axes = draw_graph("$a^$ -> b -> c; $a^$ -> c", hidden=["b"], path=["b", "c"])
    axes.figure.canvas.draw()
    assert [text.get_text() for text in axes.texts] == [r"\$a^\$", "b", "c"]
    assert len(axes.patches) == 3


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffu → t, y\rt → y; u",
        'dag {\nbb="0,0,1,1"\nt [exposure,pos="0.1,-0.2"]\nu [latent]\nu -> t\nu -> y\nt -> y\n}',
        'digraph {\nrankdir=LR; node [shape=box]\nu [observed="no"] // unseen\nu -> t, y [color=red]\nt -> y}',
    ],
)
def test_graphs_saved_by_other_tools_are_read(text):
    graph = as_graph(text)
    assert set(graph.edges) == {("u", "t"), ("u", "y"), ("t", "y")} and len(graph) == 3
    assert hidden_nodes(graph) == ({"u"} if "{" in text else set())


@pytest.mark.parametrize(
    "text",
    ["z -> t # note", "// z -> t", "z => t", "z -> t [color=red]", "digraph {z -> t [dir=both]}"],
)
def test_comments_and_attributes_never_become_names(text):
    with pytest.raises(InputError, match="Cannot read"):
        as_graph(text)
    assert set(as_graph('item #1 -> "# of visits", mass [kg]')) == {
        "item #1",
        "# of visits",
        "mass [kg]",
    }


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: identify("z -> t, y; t -> y", "t", "y", confounders=["t"]), "named twice"),
        (lambda: identify("t <-> y; t -> y", "t", "y", confounders="U(t, y)"), "not observed"),
        (lambda: draw_graph("rain -> mud", hidden="rian"), "Did you mean"),
        (lambda: draw_graph("rain -> mud", positions={"rain": (0, 0)}), "no place for 'mud'"),
        (lambda: draw_graph(""), "no nodes"),
    ],
)
def test_careless_roles_are_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
