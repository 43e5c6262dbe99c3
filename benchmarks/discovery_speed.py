"""Discovery

Random graphs, default settings, the time for one table, and the F1 of the adjacencies. "GES then FCI" is causal-learn's FCI confined to the edges of its GES, its nearest thing to GFCI. pgmpy's searches are slower than causal-learn's. causal-learn's ANM is given at most 500 rows, and its time is scaled in proportion, though it grows faster than that. For the oracle, causal-learn's PC asks networkx about separation.

Under 2x: on a very long table, `discover` also counts each column's distinct values and checks for missing and collinear ones, which causal-learn does not.
"""

import io
import logging
import warnings
from contextlib import redirect_stderr, redirect_stdout

import networkx as nx
import numpy as np
from causallearn.graph.GraphNode import GraphNode
from causallearn.search.ConstraintBased.FCI import fci
from causallearn.search.ConstraintBased.PC import pc
from causallearn.search.FCMBased.ANM.ANM import ANM
from causallearn.search.FCMBased.lingam import DirectLiNGAM
from causallearn.search.ScoreBased.GES import ges
from causallearn.utils.PCUtils.BackgroundKnowledge import BackgroundKnowledge
from timing import measure, row, section

from causalnb import SCM, causal_direction, discover, discover_with_oracle
from causalnb.worlds.scm import Normal
from causalnb.worlds.structures import f1_score, random_world, true_adjacencies

ROWS = 5000
FIRST_SEED = 20000  # the searches were developed on worlds with seeds below this


def pairs(data, matrix):
    return {frozenset(data.columns[pair]) for pair in np.argwhere(matrix)}


def peer_test(data):
    return "gsq" if data.nunique().max() == 2 else "fisherz"


def peer_ges(data):
    score = "local_score_BDeu" if peer_test(data) == "gsq" else "local_score_BIC"
    return pairs(data, ges(data.to_numpy(), score)["G"].graph)


def peer_fci(data, knowledge=None):
    graph, _ = fci(
        data.to_numpy(), peer_test(data), background_knowledge=knowledge, show_progress=False
    )
    return pairs(data, graph.graph)


def peer_ges_then_fci(data):
    kept, knowledge = peer_ges(data), BackgroundKnowledge()
    nodes = {name: GraphNode(f"X{place + 1}") for place, name in enumerate(data)}
    for a in nodes:
        for b in nodes:
            if a != b and {a, b} not in kept:
                knowledge.add_forbidden_by_node(nodes[a], nodes[b])
    return peer_fci(data, knowledge)


def peer_pc(data):
    return pairs(data, pc(data.to_numpy(), indep_test=peer_test(data), show_progress=False).G.graph)


def peer_lingam(data):
    return pairs(data, DirectLiNGAM().fit(data).adjacency_matrix_)


def quietly(search, tables):
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        timing = measure(lambda: [search(table) for table in tables], warm_up=False)
    return timing.scaled(1 / len(tables))


def searches(peers, variables, *, graphs, rows=ROWS, **options):
    worlds = [random_world(variables, seed=FIRST_SEED + i, **options) for i in range(graphs)]
    tables, truths = [world.sample(rows) for world in worlds], list(map(true_adjacencies, worlds))
    settings = "".join(f", {name} {value}" for name, value in options.items())
    given = f"{variables} variables, {rows:,} rows{settings}, mean of {graphs}"
    for method, name, peer in peers:
        ours = quietly(
            lambda data, method=method: discover(data, method=method).adjacencies, tables
        )
        theirs = peer and quietly(peer, tables)
        scores = [np.mean(list(map(f1_score, t.result, truths))) for t in (ours, theirs) if t]
        accuracy = "F1 " + " and ".join(f"{score:.3f}" for score in scores)
        row(f"`discover`, {method}", given, ours, name, theirs, accuracy)


def oracle(variables):
    world = random_world(variables, degree=2.5, seed=FIRST_SEED + 100)
    table = world.sample(50)  # causal-learn wants one, and does not read it
    dag = nx.relabel_nodes(world.graph, {name: place for place, name in enumerate(table)})

    def peer(data):
        found = pc(data.to_numpy(), indep_test="d_separation", true_dag=dag, show_progress=False)
        return pairs(data, found.G.graph)

    ours = measure(lambda: discover_with_oracle(world.graph, method="pc").adjacencies)
    theirs, truth = quietly(peer, [table]), true_adjacencies(world)
    accuracy = f"F1 {f1_score(ours.result, truth):.3f} and {f1_score(theirs.result[0], truth):.3f}"
    row(
        "`discover_with_oracle`, pc",
        f"{variables} variables",
        ours,
        "causal-learn PC",
        theirs,
        accuracy,
    )


def direction(rows):
    world = SCM(x=Normal(), y=Normal(lambda x: x + 0.5 * x**3))
    tables, part = [world.sample(rows, FIRST_SEED + i) for i in range(3)], min(rows, 500)

    def peer(data):
        forward, backward = ANM().cause_or_effect(*data[:part].to_numpy().T[:, :, None])
        return forward > 0.01 >= backward

    ours = quietly(lambda data: causal_direction(data, "x", "y").cause == "x", tables)
    theirs = quietly(peer, tables).scaled(rows / part)
    accuracy = f"{sum(ours.result)} and {sum(theirs.result)} of {len(tables)} right"
    row("`causal_direction`", f"{rows:,} rows", ours, "causal-learn ANM", theirs, accuracy)


HYBRID = ("gfci", "causal-learn GES then FCI", peer_ges_then_fci)
SINGLE = [
    ("ges", "causal-learn GES", peer_ges),
    ("fci", "causal-learn FCI", peer_fci),
    ("pc", "causal-learn PC", peer_pc),
]

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    discover(random_world(5).sample(100))  # the first call imports the searches
    section(__doc__)
    searches([HYBRID], 6, graphs=5, rows=500, degree=2)
    searches([HYBRID], 30, graphs=3, degree=2)
    searches([HYBRID, *SINGLE], 30, graphs=3, degree=3, hidden=4)
    searches([HYBRID], 30, graphs=2, degree=4)
    searches([HYBRID, *SINGLE], 15, graphs=2, kind="binary", hidden=2)
    searches([("lingam", "causal-learn DirectLiNGAM", peer_lingam)], 20, graphs=1, kind="uniform")
    searches(SINGLE[1:2], 30, graphs=1, rows=500_000, hidden=4)
    searches(SINGLE[1:2], 100, graphs=1, hidden=10)
    for kind in ["normal", "binary", "mixed"]:
        searches([("gfci", "", None)], 100, graphs=2, hidden=10, kind=kind)
    for variables in (6, 40):
        oracle(variables)
    for rows in (300, 30_000):
        direction(rows)
