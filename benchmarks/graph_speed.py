"""Questions about a graph

Random graphs with four edges at a node, on average. Each row is beside the faster of networkx and pgmpy, where both can answer, and some also beside the compiled pyAgrum or CIfly, which are given their own graphs ready built. "Plain networkx" cuts the arrows in a view of the graph and calls its tests of separation; it gives verdicts without reasons, and is handed the set of controls.

Under 2x: the first question put to a built graph checks all of it for cycles, which pgmpy's does not. CIfly walks in Rust, and pyAgrum sums in C++. On numbers, pgmpy's test is a partial correlation, which takes straight lines for granted; `check_graph` ranks every column, fits curves and compares within strata. On a small table of labels, both sides spend their time calling NumPy for each test. An `SCM` turns uniform noise into normal noise, so that a unit keeps its noise under any action, and that costs more than drawing it directly.
"""

import io
import json
import logging
import tempfile
import warnings
from functools import partial
from itertools import combinations
from pathlib import Path

import networkx as nx
import numpy as np
from matplotlib.figure import Figure
from peers import run_peer
from pgmpy.base import DAG
from pgmpy.ci_tests import ChiSquare, Pearsonr
from pgmpy.factors.discrete import TabularCPD
from pgmpy.inference import VariableElimination
from pgmpy.models import DiscreteBayesianNetwork, LinearGaussianBayesianNetwork
from pgmpy.sampling import BayesianModelSampling
from timing import Timing, compare, gap, measure, row, same, section

import causalnb as cnb
from causalnb.worlds.structures import random_world

COMPILED = ["pyagrum==3.3.1", "ciflypy==0.1.3"]
RANDOM = np.random.default_rng(4100)
RULES = cnb.can_drop_observation, cnb.can_swap_action, cnb.can_drop_action


def random_dag(nodes):
    dag = DAG()
    dag.add_nodes_from([f"v{node}" for node in range(nodes)])
    edges = np.triu(RANDOM.random((nodes, nodes)) < 4 / nodes, 1)
    dag.add_edges_from([(f"v{a}", f"v{b}") for a, b in np.argwhere(edges)])
    return dag


def picks(dag, size, count):
    return [RANDOM.choice(list(dag), size, replace=False).tolist() for _ in range(count)]


def each(function, questions):
    return lambda: [function(*question) for question in questions]


def beside_compiled(call, given, ours, task, accuracy):
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(task, file)
        file.flush()
        peers = run_peer(COMPILED, Path(__file__).with_name("graph_peers.py"), file.name)
    name, mine = min(peers, key=lambda name: peers[name][0]), measure(ours)
    row(call, given, mine, name, Timing(*peers[name]), accuracy(mine.result, peers[name][2]))


def separation(nodes):
    dag = random_dag(nodes)
    asked = [(a, b, given) for a, b, *given in picks(dag, 5, 100)]
    ours, given = each(partial(cnb.d_separated, dag), asked), f"{nodes} nodes, 100 questions"
    peers = {
        "networkx": each(lambda a, b, z: nx.is_d_separator(dag, a, b, set(z)), asked),
        "pgmpy": each(lambda a, b, z: not dag.is_dconnected(a, b, z), asked),
    }
    compare("`d_separated`", given, ours, peers, same)
    at = list(dag).index
    edges = [(at(a), at(b)) for a, b in dag.edges]
    numbered = [(at(a), at(b), [*map(at, z)]) for a, b, z in asked]
    beside_compiled("`d_separated`", given, ours, ["separation", [nodes, edges, numbered]], same)

    def first(a, b, given):
        dag.__networkx_cache__.clear()
        return cnb.d_separated(dag, a, b, given)

    compare("`d_separated`", f"{given}, each as if the first", each(first, asked), peers, same)


def plain_rules(dag, y, a, x, w):
    def separated(cut):
        return nx.is_d_separator(nx.restricted_view(dag, [], list(cut)), y, a, {x, w})

    into = list(dag.in_edges(x))
    watched = nx.has_path(nx.restricted_view(dag, [], into), a, w)
    cuts = [], dag.out_edges(a), [] if watched else dag.in_edges(a)
    return [separated([*into, *cut]) for cut in cuts]


def rules(nodes):
    asked = picks(dag := random_dag(nodes), 4, 20)
    compare(
        ", ".join(f"`{rule.__name__}`" for rule in RULES),
        f"{nodes} nodes, 20 questions",
        each(lambda y, a, x, w: [rule(dag, y, a, do=x, given=w) for rule in RULES], asked),
        {"plain networkx": each(partial(plain_rules, dag), asked)},
        same,
    )


def independences(nodes):
    dag = random_dag(nodes)
    pairs = [(a, b) for a, b in combinations(dag, 2) if b not in dag[a]]
    compare(
        "`implied_independences`",
        f"{nodes} nodes",
        partial(cnb.implied_independences, dag),
        {"networkx": each(partial(nx.find_minimal_d_separator, dag), pairs)},
        lambda found, sets: f"{len(found):,} and {sum(s is not None for s in sets):,} found",
    )


def plain_check(dag, t, y):
    """The adjustment criterion, as a function of the controls."""
    carriers = nx.descendants(dag, t) & {y, *nx.ancestors(dag, y)}
    barred = carriers.union(*(nx.descendants(dag, node) for node in carriers))
    others = nx.restricted_view(dag, [], [(t, node) for node in carriers])
    return lambda z: barred.isdisjoint(z) and nx.is_d_separator(others, t, y, set(z))


def plain_set(dag, t, y):
    backdoors = nx.restricted_view(dag, [], list(dag.out_edges(t)))
    return nx.find_minimal_d_separator(
        backdoors, t, y, restricted=set(dag) - nx.descendants(dag, t)
    )


def plain_verdicts(dag, t, y, chosen):
    valid = plain_check(dag, t, y)

    def verdict(node):
        if not valid(chosen ^ {node}):
            return "good" if node in chosen else "bad"
        rest = chosen - {node}
        idle = nx.is_d_separator(dag, node, t, rest), nx.is_d_separator(dag, node, y, rest | {t})
        return {(True, False): "helpful", (False, True): "wasteful"}.get(idle, "neutral")

    return [verdict(node) for node in dag if node not in (t, y)]


def controls(nodes):
    dag = random_dag(nodes)
    pairs = [pair for pair in picks(dag, 2, 2000) if nx.has_path(dag, *pair)][:20]
    given = f"{nodes} nodes, {len(pairs)} questions"

    def valid(*answers):
        checks = [plain_check(dag, *pair) for pair in pairs]
        shares = [np.mean([c(z) for c, z in zip(checks, sets, strict=True)]) for sets in answers]
        return "{:.0%} and {:.0%} valid".format(*shares)

    ours = each(lambda t, y: cnb.identify(dag, t, y).confounders, pairs)
    compare(
        "`identify`", given, ours, {"plain networkx": each(partial(plain_set, dag), pairs)}, valid
    )
    asked = [
        (t, y, set(z) - {t, y}) for (t, y), z in zip(pairs, picks(dag, 3, len(pairs)), strict=True)
    ]
    ours = each(lambda t, y, z: cnb.adjustment_fault(dag, t, y, z) is None, asked)
    plain = each(lambda t, y, z: plain_check(dag, t, y)(z), asked)
    compare("`adjustment_fault`", given, ours, {"plain networkx": plain}, same)
    chosen = set(cnb.identify(dag, *pairs[0]).confounders)
    compare(
        "`judge_controls`",
        f"{nodes} nodes",
        lambda: cnb.judge_controls(dag, *pairs[0])["verdict"],
        {"plain networkx": partial(plain_verdicts, dag, *pairs[0], chosen)},
        same,
    )


def testing(rows, kind):
    world = random_world(7, degree=2.3, kind=kind, seed=4101)
    log, dag = world.sample(rows, 4102), DAG(world.graph.edges)
    apart = [(a, b) for a, b in combinations(dag, 2) if b not in dag[a] and a not in dag[b]]

    def peer():
        test = (ChiSquare if kind == "binary" else Pearsonr)(log)
        return [test.run_test(a, b, [*nx.find_minimal_d_separator(dag, a, b)])[1] for a, b in apart]

    compare(
        "`check_graph`",
        f"a true graph, 7 {kind} columns, {rows:,} rows",
        lambda: cnb.check_graph(log, dag)["p_value"],
        {"pgmpy, with sets from networkx": peer},
        lambda ours, theirs: f"least p {min(ours):.2f} and {min(theirs):.2f}",
    )


def querying(nodes):
    dag, tables, network = random_dag(nodes), [], DiscreteBayesianNetwork()
    network.add_nodes_from(list(dag))
    network.add_edges_from(dag.edges)
    for name in dag:
        heads = RANDOM.uniform(0.1, 0.9, [2] * len(parents := list(dag.pred[name])))
        tables.append((name, parents, (chances := np.array([1 - heads, heads])).tolist()))
        network.add_cpds(TabularCPD(name, 2, chances.reshape(2, -1), parents, [2] * len(parents)))

    def peer(y, t, z):
        inference = VariableElimination(network.do([t]))
        return inference.query([y], {t: 1, z: 1}, show_progress=False).values[1]

    asked, given = picks(dag, 3, 10), f"{nodes} nodes, 10 actions with evidence"
    ours = each(lambda y, t, z: cnb.query_network(network, y, do={t: 1}, given={z: 1})[1], asked)
    compare("`query_network`", given, ours, {"pgmpy": each(peer, asked)})
    beside_compiled("`query_network`", given, ours, ["querying", [tables, asked]], gap)


def sampling(rows, kind):
    world = random_world(12, kind=kind, seed=4103)
    network = (DiscreteBayesianNetwork if kind == "binary" else LinearGaussianBayesianNetwork)()
    network.add_nodes_from(list(world.graph))
    network.add_edges_from(world.graph.edges)
    network.fit(world.sample(50_000, 1))

    def peer():
        if kind == "normal":
            return network.simulate(rows, seed=0)
        return BayesianModelSampling(network).forward_sample(
            rows, seed=0, show_progress=False, n_jobs=1
        )

    compare(
        "`SCM`'s sample",
        f"12 {kind} variables, {rows:,} rows",
        partial(world.sample, rows),
        {"pgmpy": peer},
        lambda ours, theirs: (
            f"correlations {gap(ours.corr(), theirs[list(ours)].astype(float).corr())}"
        ),
    )


def drawing(nodes):
    dag = random_dag(nodes)

    def draw():
        axes = cnb.draw_graph(dag, axes=Figure(figsize=(12, 8)).subplots())
        axes.figure.savefig(io.BytesIO())
        return axes

    timing = measure(draw)
    drawn = f"{len(timing.result.patches)} of {len(dag.edges)} arrows"
    row("`draw_graph`, saved as PNG", f"{nodes} nodes", timing, "", None, drawn)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)
    section(__doc__)
    for task in (separation, rules, controls):
        for nodes in (14, 250):
            task(nodes)
    for task in (independences, querying):
        for nodes in (12, 120):
            task(nodes)
    for task in (testing, sampling):
        for kind in ("binary", "normal"):
            for rows in (2000, 200_000):
                task(rows, kind)
    for nodes in (6, 60):
        drawing(nodes)
