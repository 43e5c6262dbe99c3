"""The peers' side of effect_speed.py and refute_speed.py. It runs in their environment."""

import numpy as np
import sklearn
from sklearn import ensemble
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from table_peers import serve

PEERS = [
    "doubleml==0.11.4",
    "econml==0.17.0",
    "pysensemakr==0.0.8",
    "pandas<3",  # for PySensemakr
    f"scikit-learn=={sklearn.__version__}",
]


def doubly_robust(data, regressor, classifier):
    """`regressor(extra)` is an outcome model that also reads those further columns."""
    from doubleml import DoubleMLData, DoubleMLIRM
    from econml.dr import LinearDRLearner

    x, t, y = (
        data.drop(columns=["t", "y"]).to_numpy(),
        data["t"].to_numpy(int),
        data["y"].to_numpy(),
    )

    def with_doubleml():
        fit = DoubleMLIRM(DoubleMLData.from_arrays(x, y, t), regressor([]), classifier).fit()
        return fit.coef[0], *fit.confint().iloc[0]

    def with_econml():  # one outcome model for both arms, with the treatment as its last column
        models = {"model_regression": regressor([-1]), "model_propensity": classifier}
        fit = LinearDRLearner(**models, cv=5, random_state=0).fit(y, t, W=x)
        return fit.ate(), *fit.ate_interval()

    return {"DoubleML": with_doubleml, "EconML": with_econml}


def linear(data):
    return doubly_robust(data, lambda _: LinearRegression(), LogisticRegression())


def blend(data):
    """The table holds five confounders, their squares, and then the rest of the curved design."""
    straight, bent, curved = (list(range(width)) for width in (5, 10, data.shape[1] - 2))
    ridges = [(straight, 0.1), (bent, 0.1), (curved, 30), (curved, 1)]
    boosting = {"max_iter": 60, "learning_rate": 0.15, "random_state": 0}

    def members(ridge, trees, extra):
        models = [*((columns, ridge(penalty)) for columns, penalty in ridges), (straight, trees)]
        return [
            (
                str(number),
                make_pipeline(FunctionTransformer(lambda x, c=at + extra: x[:, c]), model),
            )
            for number, (at, model) in enumerate(models)
        ]

    def regressor(extra):
        trees = ensemble.HistGradientBoostingRegressor(max_depth=4, **boosting)
        return ensemble.VotingRegressor(members(Ridge, trees, extra))

    trees = ensemble.HistGradientBoostingClassifier(max_depth=3, **boosting)
    voters = members(lambda penalty: LogisticRegression(C=1 / penalty), trees, [])
    return doubly_robust(data, regressor, ensemble.VotingClassifier(voters, voting="soft"))


def hidden_confounder(data):
    import statsmodels.api as sm
    from sensemakr import Sensemakr

    design = data.drop(columns="y").astype(float).assign(Intercept=1.0)
    confounders = list(data.columns[:5])

    def with_sensemakr():
        fit = sm.OLS(data["y"], design).fit()
        # At full strength these benchmarks pass a share of 1, on which PySensemakr fails.
        report = Sensemakr(fit, "t", benchmark_covariates=confounders, kd=0.25)
        return np.ravel(report.sensitivity_stats["rv_q"])[0]

    return {"PySensemakr": with_sensemakr}


if __name__ == "__main__":
    serve(linear, blend, hidden_confounder)
