"""Runs one peer, in its own environment, from a table in memory to weights with errors."""

import json
import os
import sys
import time
import warnings

import numpy as np
import pandas as pd


def _logit(x, chosen, options, sets, available=None):
    from xlogit import MultinomialLogit

    model, names = MultinomialLogit(), [f"x{at}" for at in range(x.shape[1])]
    model.fit(x, chosen, names, options, sets, avail=available, verbose=0)
    return model.coeff_, model.stderr


def xlogit_long(table):
    x = table[["pf", "cl", "loc", "wk", "tod", "seas"]].to_numpy(float)
    return _logit(x, *(table[name].to_numpy() for name in ("choice", "alt", "chid")))


def xlogit_mixed(table):
    """Its defaults, with normal weights by person. A deviation's sign means nothing."""
    from xlogit import MixedLogit

    model, names = MixedLogit(), ["pf", "cl", "loc", "wk", "tod", "seas"]
    columns = [table[name].to_numpy() for name in ("choice", "alt", "chid", "id")]
    options = {"randvars": dict.fromkeys(names, "n"), "panels": columns[3], "verbose": 0}
    options["n_draws"] = draws = int(os.environ["DRAWS"])
    options["batch_size"] = 500 if draws > 1000 else None
    model.fit(table[names].to_numpy(float), columns[0], names, *columns[1:3], **options)
    return np.append(model.coeff_[:6], np.abs(model.coeff_[6:])), model.stderr


def xlogit_swissmetro(table):
    """It takes only long tables. Plain arrays make one faster than its own helper does."""
    rows = table[table.PURPOSE.isin([1, 3]) & (table.CHOICE != 0)]

    def by_mode(suffix):
        return rows[[f"{mode}_{suffix}" for mode in ("TRAIN", "SM", "CAR")]].to_numpy(float).copy()

    costs, available = by_mode("CO"), by_mode("AV")
    costs[rows.GA != 0, :2] = 0
    available[rows.SP == 0, ::2] = 0
    modes, sets = np.tile([1, 2, 3], len(rows)), np.repeat(np.arange(len(rows)), 3)
    x = np.column_stack([modes == 1, modes == 3, by_mode("TT").ravel() / 100, costs.ravel() / 100])
    return _logit(x, modes == rows.CHOICE.to_numpy()[sets], modes, sets, available.ravel())


def econirl_buses(table):
    from econirl import NFXP, RewardSpec

    rows = table[(table.group == 4) & (table.month > 0)]
    rows = rows.assign(state=(rows.miles // 5000).clip(upper=89).astype(int))
    features = np.zeros((90, 2, 2))
    features[:, 1, 0], features[:, 0, 1] = -1, -0.001 * np.arange(90)
    reward = RewardSpec(features, ["replacement", "maintenance"])
    model = NFXP(n_states=90, discount=0.9999, utility=reward, se_method="asymptotic")
    model.fit(rows, state="state", action="replace", id="bus")
    return model.coef_, list(model.se_.values())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    function, path, separator, runs = sys.argv[1:]
    frame, times = pd.read_csv(path, sep=separator), []
    for _ in range(int(runs)):  # The first run imports and compiles.
        started = time.perf_counter()
        weights, errors = globals()[function](frame)
        times.append(time.perf_counter() - started)
    found = {"weights": np.ravel(weights).tolist(), "errors": np.ravel(errors).tolist()}
    print(json.dumps({"first": times[0], "warm": min(times)} | found))
