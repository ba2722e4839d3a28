"""`ulterior bandit`, and the tables that it reads."""

import numpy as np
import pandas as pd
import pytest

import ulterior as ul

NAMES = "--column", "arm=Offer", "--column", "reward=Bought", "--column", "propensity=P"


def offers(seed, n_rows=2000):
    """A simulated log in which cake sells on phones, and tea elsewhere."""
    rng = np.random.default_rng(seed)
    device, offer = rng.choice(["phone", "desk"], n_rows), rng.choice(["cake", "tea"], n_rows)
    bought = rng.random(n_rows) < np.where((device == "phone") == (offer == "cake"), 0.7, 0.2)
    age, suited = rng.integers(18, 80, n_rows), np.where(device == "phone", "cake", "tea")
    columns = {"Offer": offer, "Bought": 1 * bought, "P": 0.5, "device": device, "age": age}
    return pd.DataFrame({**columns, "suited": suited})


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    offers(0).to_csv("log.csv", index=False)
    return "log.csv"


def test_learn_then_evaluate_on_a_later_log(cli, table):
    learning = "bandit", "learn", table, *NAMES, "--context", "age,device", "--out", "policy.ul"
    robust = cli(*learning, "--json").json["evaluation"]["doubly_robust"]
    assert robust["low"] < 0.7 < robust["high"]
    policy = ul.load("policy.ul")
    assert policy.act({"device": "phone", "age": 30}) == "cake"
    later = offers(1)
    np.testing.assert_array_equal(policy.action_probabilities(later)[:, 0], later.device == "phone")

    later.to_parquet("later.parquet")
    judging = "bandit", "evaluate", "later.parquet", *NAMES, "--json"
    by_file = cli(*judging, "--policy", "policy.ul").json["importance_weighted"]
    assert by_file == cli(*judging, "--policy-column", "suited").json["importance_weighted"]
    assert by_file["value"] == pytest.approx(
        2 * np.mean(later.Bought * (later.Offer == later.suited))
    )
    assert "this very log" in cli("bandit", "evaluate", table, *NAMES, "--policy", "policy.ul").err


def test_evaluate_one_arm(cli, table):
    value, log = cli("bandit", "evaluate", table, *NAMES, "--arm", "tea", "--json").json, offers(0)
    assert value["self_normalized"]["value"] == pytest.approx(log.Bought[log.Offer == "tea"].mean())
    assert value["effective_sample_size"] == (log.Offer == "tea").sum()
    assert "doubly robust" in cli("bandit", "evaluate", table, *NAMES, "--policy", "uniform").out


def test_simulate_gives_what_the_library_gives(cli):
    options = "--means", "0.2,0.6", "--horizon", 300, "--seeds", 5, "--seed", 3
    found = cli("bandit", "simulate", *options, "--json").json["bandits"]
    expected = ul.bandits.simulate(ul.UCB(2, 300), [0.2, 0.6], 300, n_seeds=5, seed=3)
    assert list(found) == ["explore-then-commit", "ucb", "kl-ucb", "thompson"]
    assert found["ucb"]["mean"] == expected["UCB"].mean.tolist()


def test_simulate_from_each_kind_of_table(cli, table):
    def run(*options):
        return cli("bandit", "simulate", *options, "--horizon", 200, "--seeds", 2, "--json").json

    committing = "--algorithm", "explore-then-commit", "--n-explore", 100
    means = offers(0).groupby("Offer").Bought.mean()
    means.to_csv("means.csv")
    for source in (table, *NAMES[:4]), ("means.csv", *NAMES[:2], "--column", "mean=Bought"):
        regret = run(*source, *committing)["bandits"]["explore-then-commit"]["regret"]
        assert regret == pytest.approx(100 * np.ptp(means))
    contextual = run(table, "--column", "best_arm=suited", "--context", "device")
    assert contextual["bandits"]["linucb"]["regret"] < 5


@pytest.mark.parametrize(
    ("cell", "arguments", "message"),
    [
        (("P", 0), (), "log.csv, row 5: the propensity is 0"),
        (("P", 1.5), (), "log.csv, row 5: the propensity is 1.5"),
        (("Bought", np.nan), (), "log.csv, row 5: Bought is blank"),
        (("Bought", 3), (), "--reward-range"),
        (("Offer", "cak"), ("--arms", "cake,tea"), "Did you mean 'cake'?"),
        (("P", 0.5), ("--context", "Bought"), "cannot be part of the context"),
        (("P", 0.5), ("--context", "devise"), "Did you mean 'device'?"),
        (("P", 0.5), ("--arm", "tea"), "Name one policy"),
    ],
)
def test_a_fault_gives_one_message_and_no_file(cli, table, tmp_path, cell, arguments, message):
    log = offers(0, 10).astype(object)
    log.loc[3, cell[0]] = cell[1]
    log.to_csv(table, index=False)
    outcome = cli(
        "bandit", "evaluate", table, *NAMES, "--policy", "uniform", "--out", "v.ul", *arguments
    )
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert message in outcome.err
    assert not (tmp_path / "v.ul").exists()


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_a_live_log_survives_a_table(name, tmp_path):
    bandit = ul.bandits.EpsilonGreedy(["=1+1", "007", "a,b"], epsilon=0.5, log=True, seed=0)
    contexts = np.random.default_rng(0).random((50, 2))
    bandit.update_many(bandit.decide_many(contexts), contexts[:, 0])
    ul.io.write_bandit_log(log := bandit.log(), tmp_path / name)
    read = ul.io.read_bandit_log(tmp_path / name, ["x0", "x1"], arms=bandit.arms)
    for column in "actions", "rewards", "propensities", "contexts":
        np.testing.assert_array_equal(getattr(read, column), getattr(log, column))
