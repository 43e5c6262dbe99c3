"""The compiled peers of graph_speed.py, each given its own kind of graph, already built."""

import json
import sys
from pathlib import Path

import ciflypy
import numpy as np
import pyagrum as gum
from timing import measure

WALK = """
EDGES --> <--
SETS X, Z
START <-- AT X
OUTPUT ...
--> | <-- | current in Z
... | ... | current not in Z
"""


def separation(nodes, edges, questions):
    dag = gum.DAG()
    dag.addNodes(nodes)
    for edge in edges:
        dag.addArc(*edge)
    rules = ciflypy.Ruletable(WALK, table_as_string=True)
    graph = ciflypy.Graph({"-->": list(map(tuple, edges))}, rules)
    return {
        "pyAgrum": measure(lambda: [dag.dSeparation(a, b, z) for a, b, z in questions]),
        "CIfly": measure(
            lambda: [
                b not in ciflypy.reach(graph, {"X": a, "Z": z}, rules) for a, b, z in questions
            ]
        ),
    }


def querying(tables, questions):
    network = gum.BayesNet()
    for name, *_ in tables:
        network.add(name, 2)
    for name, parents, values in tables:
        for parent in parents:
            network.addArc(parent, name)
        network.cpt(name).fillWith(np.transpose(values).ravel().tolist())

    def answer(variable, action, seen):
        cut = gum.BayesNet(network)
        for parent in cut.parents(action):
            cut.eraseArc(parent, cut.idFromName(action))
        cut.cpt(action).fillWith([0, 1])
        inference = gum.VariableElimination(cut)
        inference.setNumberOfThreads(1)
        inference.setEvidence({seen: 1})
        inference.addTarget(variable)
        return inference.posterior(variable)[1]

    return {"pyAgrum": measure(lambda: [answer(*question) for question in questions])}


if __name__ == "__main__":
    task, arguments = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps({"separation": separation, "querying": querying}[task](*arguments)))
