"""d-separation, do-calculus, controls and network queries, against peers and exact enumeration."""

import inspect
import string
import subprocess
import sys
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from causalnb import (
    SCM,
    IdentificationError,
    InputError,
    adjustment_fault,
    can_drop_action,
    can_drop_observation,
    can_swap_action,
    check_graph,
    d_separated,
    implied_independences,
    judge_controls,
    query_network,
)
from causalnb.worlds.apologies import apology_world, waiting_world
from causalnb.worlds.scm import Coin


def random_dag(seed, nodes=6, density=0.4):
    random = np.random.default_rng(seed)
    dag = nx.DiGraph()
    dag.add_nodes_from("abcdefghijkl"[:nodes])
    dag.add_edges_from(pair for pair in combinations(dag, 2) if random.random() < density)
    return dag


def random_world(dag, seed):
    """Coins with arbitrary tables, so that no two paths cancel."""
    random = np.random.default_rng(seed)

    def coin(parents):
        table = random.uniform(0.05, 0.95, [2] * len(parents))

        def rule(*values):
            return table[values]

        kind = inspect.Parameter.POSITIONAL_ONLY
        rule.__signature__ = inspect.Signature([inspect.Parameter(p, kind) for p in parents])
        return Coin(rule)

    return SCM(**{node: coin(list(dag.pred[node])) for node in dag})


def split(random, nodes, groups):
    """Disjoint groups, of which the first two are not empty."""
    nodes = random.permutation(list(nodes)).tolist()
    places = [0, 1, *random.integers(groups + 2, size=len(nodes) - 2)]
    return [[n for n, p in zip(nodes, places, strict=True) if p == g] for g in range(groups)]


def ones(names):
    return dict.fromkeys(names, 1)


def test_d_separation_agrees_with_networkx_and_pgmpy():
    from pgmpy.base import DAG

    random, answers = np.random.default_rng(0), []
    for seed in range(60):
        dag = random_dag(seed, 10, 0.2)
        peer = DAG(dag.edges)
        peer.add_nodes_from(list(dag))
        for _ in range(15):
            first, second, given = split(random, dag, 3)
            answers.append(answer := d_separated(dag, first, second, given))
            assert answer == nx.is_d_separator(dag, set(first), set(second), set(given))
            connected = peer.is_dconnected(first[0], second[0], given)
            assert d_separated(peer, first[0], second[0], given) != connected
    assert 0.1 < np.mean(answers) < 0.9


def test_an_edited_graph_is_read_again_and_any_names_will_do():
    dag = nx.DiGraph([(0, (1, 2)), ("two words", (1, 2))])
    assert d_separated(dag, 0, "two words") and not d_separated(dag, 0, "two words", (1, 2))
    dag.add_edge(0, "two words")
    assert not d_separated(dag, 0, "two words")
    assert d_separated([("a", "b"), ("b", "c")], "a", {"c"}, iter("b"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("rain -> mud", "rian", "mud"), "Did you mean 'rain'"),
        (("a -> b", "a", "b", "a"), "named twice"),
        (("a -> b", [], "b"), "at least one"),
        (("a -> b", [["a"]], "b"), "Unknown graph node"),
        ((nx.DiGraph([(1, 2), (2, 1)]), 1, 2), "cycle"),
        ((nx.Graph([(1, 2)]), 1, 2), "undirected"),
    ],
)
def test_bad_questions_are_refused(arguments, message):
    for ask in (d_separated, lambda g, y, a, w=(): can_drop_action(g, y, a, given=w)):
        with pytest.raises(InputError, match=message):
            ask(*arguments)


def test_each_rule_holds_exactly_when_the_world_says_so():
    random, allowed = np.random.default_rng(1), []
    for seed in range(25):
        dag = random_dag(seed, 5, 0.45)
        world = random_world(dag, seed)
        for _ in range(3):
            (y, *_), a, x, w = split(random, dag, 4)
            seeing = world.do(**ones(x)).mean(y, ones(a + w))
            doing = world.do(**ones(x + a)).mean(y, ones(w))
            neither = world.do(**ones(x)).mean(y, ones(w))
            rules = can_drop_observation, can_swap_action, can_drop_action
            allowed.append([rule(dag, y, a, do=x, given=w) for rule in rules])
            gaps = np.abs([seeing - neither, doing - seeing, doing - neither])
            assert allowed[-1] == list(gaps < 1e-12)
    assert np.any(allowed, 0).all() and not np.all(allowed, 0).any()


def test_rule_3_keeps_the_arrows_into_a_cause_of_what_is_seen():
    assert can_drop_action("y -> a -> w", "y", "a")
    assert not can_drop_action("y -> a, w; a -> w", "y", "a", given="w")
    assert not can_drop_action("y -> a -> w", "y", "a", given="w")
    assert can_drop_action("y -> a -> x -> w", "y", "a", do="x", given="w")


def test_implied_independences_are_complete_and_minimal():
    for seed in range(40):
        dag, hidden = random_dag(seed, 8, 0.3), ["a", "d"][: seed % 3]
        seen = set(dag) - set(hidden)
        found = {frozenset(c[:2]): set(c.given) for c in implied_independences(dag, hidden)}
        for a, b in combinations(seen, 2):
            peer = nx.find_minimal_d_separator(dag, a, b, restricted=seen)
            given = found.get(frozenset([a, b]))
            assert (given is None) == (peer is None)
            assert given is None or (given <= seen and nx.is_minimal_d_separator(dag, a, b, given))


def test_a_double_arrow_cannot_be_conditioned_on():
    assert implied_independences("t <-> y; t -> m -> y") == []
    assert list(map(str, implied_independences("a -> b -> c"))) == ["a ⊥ c | b"]
    with pytest.raises(InputError, match="limit"):
        implied_independences(nx.path_graph(201, nx.DiGraph))


def test_an_adjustment_has_no_fault_exactly_when_it_gives_the_effect():
    valid = []
    for seed in range(25):
        dag = random_dag(seed, 5, 0.5)
        world, (t, y) = random_world(dag, seed), ["bd", "cd", "be", "db"][seed % 4]
        joint = world.distribution(*dag).to_numpy().reshape([2] * 5)
        truth, others = world.do(**{t: 1}).mean(y), set(dag) - {t, y}
        for controls in (c for size in range(4) for c in combinations(sorted(others), size)):
            cells = np.einsum(f"abcde->{''.join(controls)}{t}{y}", joint)
            formula = (cells[..., 1, 1] / cells[..., 1, :].sum(-1) * cells.sum((-1, -2))).sum()
            valid.append(adjustment_fault(dag, t, y, controls) is None)
            assert valid[-1] == (abs(formula - truth) < 1e-12), (seed, controls)
    assert 0.1 < np.mean(valid) < 0.9


def test_the_verdicts_on_controls():
    judged = judge_controls(apology_world().graph, "apology", "satisfied")
    assert judged["verdict"].to_dict() == {
        "angry": "good",
        "prompt": "wasteful",
        "heard": "bad",
        "loyal": "helpful",
        "audited": "bad",
    }
    judged = judge_controls("t <-> c; c <-> y; t -> y, d; e", "t", "y")
    assert judged["verdict"].to_dict() == {"c": "bad", "d": "wasteful", "e": "neutral"}
    assert "-> c <-" in judged.loc["c", "reason"] and not judged["adjust"].any()
    for graph in ("t <-> y; t -> y", "t <-> y; t -> m -> y"):
        with pytest.raises(IdentificationError, match="is open"):
            judge_controls(graph, "t", "y")


def test_on_discrete_data_the_test_is_cochran_mantel_haenszel():
    from scipy.stats import chi2, chi2_contingency
    from statsmodels.stats.contingency_tables import StratifiedTable

    log = apology_world().sample(500, 3)
    ours = check_graph(log, "heard <- apology -> audited")["p_value"].item()
    tables = [pd.crosstab(g["heard"], g["audited"]).to_numpy() for _, g in log.groupby("apology")]
    assert ours == pytest.approx(StratifiedTable(tables).test_null_odds().pvalue)
    labels = pd.DataFrame(np.random.default_rng(0).choice(list("wxyz"), (300, 2)))
    pearson = chi2_contingency(pd.crosstab(labels[0], labels[1])).statistic
    assert check_graph(labels, "0; 1")["p_value"].item() == pytest.approx(
        chi2.sf(pearson * 299 / 300, 9)
    )


def test_rare_flags_do_not_contradict_a_true_graph_but_can_a_false_one():
    from scipy.stats import hypergeom

    flags = np.random.default_rng(0).random((100, 300, 6)) < 0.02
    runs = [check_graph(pd.DataFrame(table), "0; 1; 2; 3; 4; 5") for table in flags]
    assert sum(run["contradicted"].any() for run in runs) <= 10
    place = np.arange(300)
    for shared in (1, 2, 3):
        table = pd.DataFrame({"a": place < 6, "b": (place + shared - 6) % 300 < 6})
        found = check_graph(table, "a; b").iloc[0]
        assert 0.5 < found["p_value"] / hypergeom.sf(shared - 1, 300, 6, 6) < 10
        assert found["contradicted"] == (shared > 1)


def test_a_curved_arrow_that_is_left_out_is_found_in_a_user_s_table():
    from statsmodels.stats.multitest import multipletests

    random = np.random.default_rng(0)
    z = random.normal(size=1500)
    a = z + random.normal(size=1500)
    table = pd.DataFrame(
        {
            "z": np.exp(z),
            "a": a,
            "b": (a - z) ** 2 + random.normal(size=1500),
            "shop": np.where(z + random.normal(size=1500) > 0, "north", "south"),
            "day": pd.Timestamp("2020") + pd.to_timedelta(random.integers(99, size=1500), "D"),
            "same": True,
        },
        index=["row"] * 1500,
    )
    before = table.copy()
    tests = check_graph(table, "z -> a, b, shop; day; same")
    assert tests.index[0] == "a ⊥ b | z" and tests["contradicted"].sum() == 1
    assert tests["p_value"].isna().sum() == 5
    tested = tests.dropna()
    assert (tested["contradicted"] == multipletests(tested["p_value"], method="holm")[0]).all()
    pd.testing.assert_frame_equal(table, before)


def test_check_graph_on_graphs_that_say_nothing_and_on_bad_tables():
    table = waiting_world().sample(50)
    assert check_graph(table, "wait -> score").empty
    with pytest.raises(InputError, match="needs two"):
        check_graph(table, "x -> y")
    with pytest.raises(InputError, match="missing"):
        check_graph(table.assign(wait=np.nan), "wait; score")


def exact_network(world):
    from pgmpy.models import DiscreteBayesianNetwork

    joint = world.distribution(*world.mechanisms).reset_index()
    network = DiscreteBayesianNetwork(world.graph.edges)
    network.add_nodes_from(list(world.graph))
    return network.fit(joint.iloc[:, :-1], sample_weight=joint["probability"].to_numpy())


def test_network_queries_match_interventions_on_the_world():
    random = np.random.default_rng(2)
    for seed in range(6):
        world = random_world(dag := random_dag(seed, 6, 0.5), seed)
        network = exact_network(world)
        for _ in range(6):
            (y, *_), do, given = split(random, dag, 3)
            answer = query_network(network, y, do=ones(do), given=ones(given))
            assert answer[1] == pytest.approx(world.do(**ones(do)).mean(y, ones(given)))
        assert set(network.edges) == set(dag.edges)


def test_network_queries_with_labels_and_bad_input():
    from pgmpy.models import DiscreteBayesianNetwork

    table = pd.DataFrame({"sky": ["wet", "dry", "dry"], "road": ["mud", "dust", "dust"]})
    network = DiscreteBayesianNetwork([("sky", "road"), ("road", "car")])
    with pytest.raises(InputError, match="fit it"):
        query_network(network, "road")
    network.fit(table.assign(car=["slow", "fast", "slow"]))
    assert query_network(network, "sky", do={"road": "mud"})["wet"] == pytest.approx(1 / 3)
    assert query_network(network, "sky", given={"road": "mud"})["wet"] == 1
    for question, message in [
        ({"do": {"sky": "damp"}}, "Unknown sky value"),
        ({"do": {"sky": "wet"}, "given": {"road": "dust"}}, "probability zero"),
        ({"do": ["sky"]}, "map variables"),
        ({"do": {"car": "slow"}}, "named twice"),
    ]:
        with pytest.raises(InputError, match=message):
            query_network(network, "car", **question)


def test_a_child_s_table_cannot_relabel_its_parent_s_values():
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork

    network = DiscreteBayesianNetwork([("sky", "road")])
    names = {"sky": ["wet", "dry"], "road": ["mud", "dust"]}
    network.add_cpds(
        TabularCPD("sky", 2, [[0.9], [0.1]], state_names={"sky": ["dry", "wet"]}),
        TabularCPD("road", 2, [[0.8, 0.3], [0.2, 0.7]], ["sky"], [2], state_names=names),
    )
    assert query_network(network, "sky")["dry"] == pytest.approx(0.9)


def test_only_the_gumbel_module_loads_torch():
    names = (
        "check_graph judge_controls query_network counterfactual_table probabilities_of_causation"
    )
    code = f"import sys; from causalnb import {', '.join(names.split())}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"torch", "pgmpy", "matplotlib.pyplot"} & set(loaded.stdout.split())


def test_a_cycle_added_after_a_question_is_refused_also_through_a_view():
    dag = nx.DiGraph([(0, 1), (1, 2)])
    view = nx.restricted_view(dag, [], [])
    assert d_separated(dag, 0, 2, 1) and d_separated(view, 0, 2, 1)
    dag.add_edge(2, 0)
    for graph in (dag, view):
        with pytest.raises(InputError, match="cycle"):
            d_separated(graph, 0, 2, 1)


def network_of(parents, table):
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork

    network = DiscreteBayesianNetwork()
    network.add_edges_from([(parent, node) for node, its in parents.items() for parent in its])
    network.cpds = [TabularCPD(n, 2, table(its), its, [2] * len(its)) for n, its in parents.items()]
    return network


def test_much_evidence_does_not_round_to_zero_and_a_dense_network_is_refused():
    parents = {"cause": [], **{f"sign {i}": ["cause"] for i in range(150)}}
    network = network_of(
        parents, lambda its: [[0.999, 0.99899], [0.001, 0.00101]] if its else [[0.5]] * 2
    )
    answer = query_network(network, "cause", given=ones(list(parents)[1:]))
    assert answer[1] / answer[0] == pytest.approx(1.01**150)
    roots = string.ascii_letters[:27]
    pairs = {a + b: [a, b] for a, b in combinations(roots, 2)}
    network = network_of(
        {a: [] for a in roots} | pairs, lambda its: np.full((2, 2 ** len(its)), 0.5)
    )
    with pytest.raises(InputError, match="limit"):
        query_network(network, "a", given=ones(pairs))
