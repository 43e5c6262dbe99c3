"""Counterfactuals

Gumbel noise is timed on positions by classes, in double precision on both sides. Plain abduction draws the maximum and truncates the other classes below it. DoWhy's gcm fits and replays the same mechanisms, and the errors are from each row's true counterfactual. The plain probabilities of causation are logistic g-computation put through Tian and Pearl's formulas, with 200 bootstrap refits (timed on 10).

Under 2x: both sides of a Gumbel row draw, add and take logarithms of every number, and on few numbers the checks of the input weigh as much. `counterfactual_table` checks overlap, which gcm does not. The plain bounds are the same arithmetic without the checks that the probabilities fit together.
"""

from functools import partial

import networkx as nx
import numpy as np
import torch
from dowhy import gcm
from sklearn.linear_model import LogisticRegression
from timing import compare, gap, measure, row, same, section

import causalnb as cnb
from causalnb.worlds.apologies import apology_world, waiting_world

SEED = 4200


def prior(*shape):
    return torch.rand(shape, dtype=torch.float64).log_().neg_().log_().neg_()


def top_down(logits, observed):
    scores, top = logits.double().log_softmax(-1), prior(len(logits), 1)
    below = -torch.logaddexp(-top, -(scores + prior(*scores.shape)))
    return below.scatter(1, observed[:, None], top) - scores


def gumbel(*shape):
    generator, given = torch.manual_seed(SEED), "{:,} by {:,}".format(*shape)
    logits, noise = 3 * torch.randn(shape), prior(*shape)
    observed = cnb.gumbel_choice(logits, noise)
    compare(
        "`gumbel_noise`",
        given,
        partial(cnb.gumbel_noise, shape, generator=generator),
        {"plain torch": partial(prior, *shape)},
        lambda *draws: "means off by {:.0e} and {:.0e}".format(
            *(abs(d.mean() - np.euler_gamma) for d in draws)
        ),
    )
    plain = {"plain torch": lambda: (logits + noise).argmax(-1)}
    compare("`gumbel_choice`", given, partial(cnb.gumbel_choice, logits, noise), plain, same)

    def reproduced(*draws):
        shares = [((logits + draw).argmax(-1) == observed).float().mean() for draw in draws]
        return "reproduce {:.0%} and {:.0%}".format(*shares)

    ours = partial(cnb.abduce_gumbel, logits, observed, generator=generator)
    compare(
        "`abduce_gumbel`",
        given,
        ours,
        {"plain torch": partial(top_down, logits, observed)},
        reproduced,
    )


def dowhy(data, graph, learner):
    model = gcm.InvertibleStructuralCausalModel(nx.DiGraph(graph.edges))
    if learner == "auto":
        gcm.auto.assign_causal_mechanisms(model, data)
    else:
        for node, parents in model.graph.in_degree:
            line = gcm.AdditiveNoiseModel(gcm.ml.create_linear_regressor())
            model.set_causal_mechanism(node, line if parents else gcm.EmpiricalDistribution())
    gcm.fit(model, data)
    return gcm.counterfactual_samples(model, {"wait": lambda _: 5}, observed_data=data)


def table(rows, learner):
    world = waiting_world()
    data, twins = world.sample(rows, SEED), world.do(wait=5).sample(rows, SEED)["score"]
    compare(
        "`counterfactual_table`",
        f"{learner} learner, {rows:,} rows",
        lambda: cnb.counterfactual_table(data, world.graph, {"wait": 5}, learner=learner).table,
        {"DoWhy gcm": partial(dowhy, data, world.graph, learner)},
        lambda *tables: "errors {:.3f} and {:.3f}".format(
            *((t["score"] - twins).abs().mean() for t in tables)
        ),
        warm_up=learner == "linear",
    )


def plain_bounds(joint, acted):
    """Tian and Pearl's bounds on necessity, sufficiency and both."""
    (p00, p01), (p10, p11) = np.moveaxis(joint, (-2, -1), (0, 1))
    (y0, y1), y = acted.T, p01 + p11
    necessity = np.clip([(y - y0) / p11, (1 - y0 - p00) / p11], 0, 1)
    sufficiency = np.clip([(y1 - y) / p00, (y1 - p11) / p00], 0, 1)
    return np.moveaxis([necessity, sufficiency, necessity * p11 + sufficiency * p00], 1, -1)


def bounds(tables):
    random = np.random.default_rng(SEED)
    joint = random.dirichlet([2] * 4, tables).reshape(-1, 2, 2)
    acted = random.uniform(joint[..., 1], 1 - joint[..., 0])
    plain = {"plain NumPy": partial(plain_bounds, joint, acted)}
    compare(
        "`causation_bounds`",
        f"{tables:,} tables",
        partial(cnb.causation_bounds, joint, acted),
        plain,
    )


def causation(rows):
    world, names = apology_world(), ["apology", "satisfied"]
    data, random = world.sample(rows, SEED), np.random.default_rng(SEED)
    values = data[[*names, "angry", "loyal"]].to_numpy()

    def plain(sample):
        t, y, z = sample[:, 0], sample[:, 1], sample[:, 2:]
        models = [LogisticRegression().fit(z[t == arm], y[t == arm]) for arm in (0, 1)]
        acted = np.array([model.predict_proba(z)[:, 1].mean() for model in models])
        return plain_bounds(np.bincount(2 * t + y).reshape(2, 2) / rows, acted)

    ours = measure(
        partial(cnb.probabilities_of_causation, data, *names, confounders=["angry", "loyal"])
    )
    theirs = measure(lambda: [plain(values[random.integers(rows, size=rows)]) for _ in range(10)])
    acted = np.array([world.do(apology=t).mean("satisfied") for t in (0, 1)])
    truth = plain_bounds(world.distribution(*names).unstack().to_numpy(), acted)
    found = [
        [b.low.value, b.high.value]
        for b in (ours.result.necessity, ours.result.sufficiency, ours.result.both)
    ]
    accuracy = f"{gap(found, truth)} and {gap(plain(values), truth)} of the truth"
    row(
        "`probabilities_of_causation`",
        f"{rows:,} rows",
        ours,
        "plain scikit-learn",
        theirs.scaled(20),
        accuracy,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    gcm.config.disable_progress_bars()
    gcm.config.set_default_n_jobs(1)  # so that all its work is in this process's CPU time
    section(__doc__)
    for shape in [(1, 49_152), (1500, 16), (320, 49_152)]:
        gumbel(*shape)
    for rows, learner in [(1500, "linear"), (150_000, "linear"), (1500, "auto"), (15_000, "auto")]:
        table(rows, learner)
    for rows in (1500, 150_000):
        causation(rows)
    for tables in (10, 50_000):
        bounds(tables)
