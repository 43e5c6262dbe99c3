"""The peers' side of natural_speed.py. It runs in their environments."""

import pandas as pd
from table_peers import serve

COVARIATES = ["x0", "x1", "x2"]


def instrumental_variables(data):
    import pyfixest
    from ivmodels import KClass
    from ivmodels.tests import inverse_anderson_rubin_test
    from linearmodels.iv import IV2SLS

    def with_linearmodels():
        exogenous = data[COVARIATES].assign(constant=1.0)
        fit = IV2SLS(data["y"], exogenous, data["t"], data["z"]).fit(debiased=True)
        return fit.params["t"], *fit.conf_int().loc["t"]

    def with_pyfixest():
        fit = pyfixest.feols("y ~ x0 + x1 + x2 | t ~ z", data, vcov="hetero")
        return fit.coef()["t"], *fit.confint().loc["t"]

    def with_ivmodels():
        arrays = [data[name].to_numpy() for name in (["z"], ["t"], "y")]
        found = inverse_anderson_rubin_test(*arrays, C=data[COVARIATES].to_numpy())
        model = KClass("tsls").fit(arrays[1], arrays[2], arrays[0], C=data[COVARIATES].to_numpy())
        return model.coef_[0], *found._boundary().ravel()

    return {
        "linearmodels": with_linearmodels,
        "pyfixest": with_pyfixest,
        "ivmodels (equal variances)": with_ivmodels,
    }


def difference_in_differences(data):
    import pyfixest
    from diff_diff import ImputationDiD

    first = data["month"].where(data["prompt"]).groupby(data["forum"]).transform("min")
    data = data.assign(first=first.fillna(0).astype(int), on=data["prompt"].astype(int))

    def with_diff_diff():
        fit = ImputationDiD().fit(data, "hostile", "forum", "month", "first")
        return fit.overall_att, *fit.overall_conf_int

    def two_way():
        fit = pyfixest.feols("hostile ~ on | forum + month", data, vcov={"CRV1": "forum"})
        return fit.coef().iloc[0], *fit.confint().iloc[0]

    return {"diff-diff, imputation": with_diff_diff, "pyfixest, two-way fixed effects": two_way}


def regression_discontinuity(data):
    import rdrobust_rust
    from rdrobust import rdrobust

    def with_rdrobust():
        fit = rdrobust(data["readers"], data["score"])
        return fit.coef.iloc[0, 0], *fit.ci.iloc[2]

    def with_rust():
        fit = rdrobust_rust.rdrobust(data["readers"].to_numpy(), data["score"].to_numpy())
        return fit["coef"][0], *fit["ci"][2]

    return {"rdrobust": with_rdrobust, "rdrobust-rust": with_rust}


def synthetic_control(data):
    from pysyncon import Synth

    def with_pysyncon():
        wide = data.pivot(index="month", columns="city", values="visits")
        before = wide.index < data["month"][data["paywall"]].min()
        past, gaps = wide[before], []
        for city in wide.columns:  # the treated city, then each placebo
            donors, model = past.columns.difference([0, city]), Synth()
            columns = past[donors], past[city]
            # pysyncon divides each period by its spread; these weights undo that.
            spread = pd.concat(columns, axis=1).var(axis=1).to_numpy()
            model.fit(None, *columns, *columns, custom_V=spread / spread.sum())
            gaps.append((wide[city] - wide[donors] @ model.W)[~before].mean())
        return gaps[:1]

    return {"pysyncon, with placebos": with_pysyncon}


def time_series_impact(data):
    from causalimpact import CausalImpact

    start = int((data["effect"] == 0).sum())
    table = data[["signups", "searches"]].reset_index(drop=True)

    def with_causalimpact():
        periods = [0, start - 1], [start, len(table) - 1]
        found = CausalImpact(table, *periods, nseasons=[{"period": 7}]).summary_data["average"]
        return found[["abs_effect", "abs_effect_lower", "abs_effect_upper"]].tolist()

    return {"pycausalimpact": with_causalimpact}


if __name__ == "__main__":
    serve(
        instrumental_variables,
        difference_in_differences,
        regression_discontinuity,
        synthetic_control,
        time_series_impact,
    )
