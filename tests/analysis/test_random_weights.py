"""Random weights, against Gauss-Hermite quadrature of the likelihood written out plainly."""

import json
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp, softmax
from scipy.stats import norm
from worlds import differences, expert

import ulterior as ul
from ulterior import analyse

MODEL = {
    "discount": 0,
    "columns": {"episode": "person", "state": "set", "action": "option", "chosen": "taken"},
    "features": {name: name for name in ("price", "quality", "size")},
}


def quadrature(dimensions, count=32):
    nodes, shares = np.polynomial.hermite_e.hermegauss(count)
    grid = np.array(list(product(range(count), repeat=dimensions)))
    return nodes[grid], (shares / shares.sum())[grid].prod(axis=1)


def tastes(moments, z):
    """Price is log-normal, quality normal, and size the same for all."""
    price, quality, size, price_sd, quality_sd, correlation = moments
    variance = np.log1p((price_sd / price) ** 2)
    prices = price * np.exp(variance**0.5 * z[:, 0] - variance / 2)
    qualities = quality + quality_sd * (
        correlation * z[:, 0] + (1 - correlation**2) ** 0.5 * z[:, 1]
    )
    return np.column_stack([prices, qualities, np.full(len(z), size)])


class Shoppers:
    def __init__(self, people=120, choices=8, moments=(-1.5, 1, 0.5, 0.9, 1, 0.5), seed=0):
        rng = np.random.default_rng(seed)
        self.x = rng.normal(size=(people, choices, 3, 3))
        self.own = tastes(moments, rng.normal(size=(people, 2)))
        rewards = np.einsum("ntad,nd->nta", self.x, self.own)
        self.taken = (rewards + rng.gumbel(size=rewards.shape)).argmax(axis=2)
        rows = np.arange(rewards.size)
        self.table = dict(zip(MODEL["features"], self.x.reshape(-1, 3).T, strict=True))
        self.table |= {"person": rows // (3 * choices), "set": rows // 3, "option": rows % 3}
        self.table["taken"] = 1 * (rows % 3 == self.taken.ravel()[rows // 3])
        self.fit = ul.fit_panel(self.table, MODEL)

    def joint(self, moments, count=32):
        z, shares = quadrature(2, count)
        logs = log_softmax(self.x @ (weights := tastes(moments, z)).T, axis=2)
        own = np.take_along_axis(logs, self.taken[..., None, None], 2).sum(axis=(1, 2))
        return own + np.log(shares), weights


@cache
def shoppers():
    people = Shoppers()
    options = {"log_normal": "price", "correlated": True, "draws": 1024}
    return people, analyse.random_weights(people.fit, "quality", **options)


def test_one_shot_choices_reach_the_maximum_of_the_integral_with_its_errors():
    people, fit = shoppers()

    def log_likelihood(moments):
        return logsumexp(people.joint(moments, 20)[0], axis=1).sum()

    assert fit.names[3:] == ("price [sd]", "quality [sd]", "price, quality [correlation]")
    assert fit.log_likelihood == pytest.approx(
        logsumexp(people.joint(fit.weights)[0], 1).sum(), abs=0.02
    )
    hessian = differences(lambda at: differences(log_likelihood, at, 1e-3), fit.weights, 1e-3)
    covariance = -np.linalg.inv(hessian)
    np.testing.assert_allclose(fit.std_errors, np.sqrt(covariance.diagonal()), rtol=0.01)
    step = covariance @ differences(log_likelihood, fit.weights)
    assert (np.abs(step) < 0.02 * fit.std_errors).all()


def test_each_persons_weights_are_the_posteriors():
    people, fit = shoppers()
    joint, weights = people.joint(fit.weights, 48)
    means = softmax(joint, axis=1) @ weights
    deviations = np.sqrt(softmax(joint, axis=1) @ weights**2 - means**2 + 1e-12)
    for at, name in enumerate(fit.random):
        np.testing.assert_allclose(fit.people[name], means[:, at], atol=0.01)
        np.testing.assert_allclose(fit.people[f"{name} [sd]"], deviations[:, at], rtol=0.03)


def test_a_what_if_averages_over_the_distribution():
    people, fit = shoppers()
    z, shares = quadrature(2)
    weights = tastes(fit.weights, z)
    before, after = (people.x @ (weights + np.array([0, 0, more])).T for more in (0, 1))
    gains = (logsumexp(after, axis=2) - logsumexp(before, axis=2)).mean(axis=(0, 1))
    answer = analyse.what_if(fit, shift={"size": 1}, per="price")
    assert answer.change("value") == pytest.approx(gains @ shares, rel=2e-3)
    assert answer.change("welfare") == pytest.approx(gains / -weights[:, 0] @ shares, rel=5e-3)


def test_ratios_are_the_mean_and_deviation_of_peoples_own():
    fit, (z, shares) = shoppers()[1], quadrature(2)

    def moments(at):
        ratios = (weights := tastes(at, z))[:, 1:] / weights[:, :1]
        return np.append(means := shares @ ratios, np.sqrt(shares @ ratios**2 - means**2))

    found, slopes = analyse.ratios(fit, "price"), differences(moments, fit.weights)
    assert list(found["feature"]) == ["quality", "size", "quality [sd]", "size [sd]"]
    np.testing.assert_allclose(found["ratio"], moments(fit.weights), rtol=1e-6)
    variances = (slopes.T @ fit.covariance @ slopes).diagonal()
    np.testing.assert_allclose(found["std_error"], np.sqrt(variances), rtol=1e-4)
    with pytest.raises(ul.InputError, match="has no mean"):
        analyse.ratios(fit, "quality")


def test_held_out_people_are_scored_by_the_integral():
    fit, others = shoppers()[1], Shoppers(40, seed=1)
    found = analyse.check(fit, ul.io.read_like(fit, others.table))
    expected = logsumexp(others.joint(fit.weights)[0], axis=1).sum()
    assert found.log_likelihood == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("people", "choices"), [(2000, 1), (200, 10), (15, 600)])
def test_more_draws_than_the_default_move_no_weight_by_a_tenth_of_its_error(people, choices):
    plain = Shoppers(people, choices, seed=2).fit
    fit = analyse.random_weights(plain, ["price", "quality"])
    finer = analyse.random_weights(plain, ["price", "quality"], draws=16 * fit.draws, seed=1)
    assert (np.abs(fit.weights - finer.weights) < 0.1 * finer.std_errors).all()
    np.testing.assert_allclose(fit.std_errors, finer.std_errors, rtol=0.05)
    assert f"{fit.draws:,} for each" in fit.summary()


def test_too_few_draws_are_said_to_be_so():
    fit = analyse.random_weights(shoppers()[0].fit, draws=8)
    assert any("Take more" in said for said in fit.caveats())


def test_one_who_is_drawn_twice_is_two_people():
    people, fit = shoppers()
    counts = np.where(np.arange(120) < 60, 2.0, 0.0)
    twice = fit.resampled(fit.sample_of(), counts)
    half = {name: column[: len(column) // 2] for name, column in people.table.items()}
    options = {"log_normal": "price", "correlated": True, "draws": 1024}
    once = analyse.random_weights(ul.fit_panel(half, MODEL), "quality", **options)
    assert (np.abs(twice.weights - once.weights) < 0.05 * once.std_errors).all()


def test_drawing_each_person_twice_changes_nothing_under_sampling_weights():
    table = shoppers()[0].table
    plain = ul.fit_panel(table | {"w": 1 + table["person"] % 4}, MODEL, sampling_weights="w")
    for mix in analyse.random_weights, analyse.latent_classes:
        fit = mix(plain, vary="quality")
        again = fit.resampled(fit.sample_of(), np.full(120, 2.0))
        assert (np.abs(again.weights - fit.weights) < 0.02 * fit.std_errors).all()


def test_where_all_are_alike_the_test_halves_its_p_value():
    plain = Shoppers(moments=(-1.5, 1, 0.5, 0, 0, 0), seed=3).fit
    fit = analyse.random_weights(plain, "quality")
    test = analyse.likelihood_ratio(plain, fit)
    assert fit.converged
    assert fit.intervals()[-1, 0] == 0
    assert test.p_value == pytest.approx(norm.sf(test.statistic**0.5))


def test_dynamic_choices_reach_the_maximum_of_the_integral_with_its_errors(walkers):
    rng = np.random.default_rng(0)
    tastes_for_mud = -np.exp(0.6 * rng.normal(size=60))
    episodes = [walkers.episodes([1, mud, 0.5], 1, seed=rng)[0] for mud in tastes_for_mud]
    fit = analyse.random_weights(
        walkers.fit(episodes, fixed={"north": 0.5}), "mud", log_normal="mud"
    )
    states, actions = np.array(episodes).transpose(1, 0, 2)
    steps = np.arange(20) * bool(walkers.mdp.horizon) + 0 * states

    def joint(at, count=14):
        z, shares = quadrature(1, count)
        logs, muds = [], tastes([at[1], 0, 0, at[2], 0, 0], z @ [[1, 0]])[:, 0]
        for mud in muds:
            policy = expert(walkers.mdp, walkers.features, [at[0], mud, 0.5])
            chances = policy.probabilities_of(steps.ravel(), (4 * states + actions).ravel())
            logs.append(np.log(chances + 1e-300).reshape(60, 20).sum(axis=1))
        return logs + np.log(shares)[:, None], muds

    def log_likelihood(at):
        return logsumexp(joint(at)[0], axis=0).sum()

    at, errors = fit.weights[[0, 1, 3]], fit.std_errors[[0, 1, 3]]
    covariance = -np.linalg.inv(
        differences(lambda w: differences(log_likelihood, w, 1e-3), at, 1e-3)
    )
    np.testing.assert_allclose(errors, np.sqrt(covariance.diagonal()), rtol=0.03)
    assert (np.abs(covariance @ differences(log_likelihood, at)) < 0.1 * errors).all()
    logs, muds = joint(at, 100)
    np.testing.assert_allclose(fit.people["mud"], muds @ softmax(logs, axis=0), rtol=0.01)


def test_travellers_tastes_are_recovered(drivers):
    lefts = np.random.default_rng(0).normal(-1.2, 0.6, 80)
    parts = [drivers.trips(-14, left, 10, seed=at) for at, left in enumerate(lefts)]
    fit = analyse.random_weights(drivers.fit(*parts), "left_turn", by="part")
    assert (np.abs(fit.weights - [-14, -1.2, -3, 0.6]) < 3 * fit.std_errors).all()
    logs = np.full((len(z := np.linspace(-4, 4, 41)), 80), -np.inf)
    for own, left in zip(logs, fit.weights[1] + fit.weights[3] * z, strict=True):
        model = ul.routes.RouteModel.of(
            drivers.city, dict(zip(fit.names[:3], fit.weights, strict=False)) | {"left_turn": left}
        )
        with suppress(ul.UnboundedError):
            own[:] = model.log_probabilities(fit.pooled.trips).reshape(80, 10).sum(axis=1)
    total = logsumexp(logs + log_softmax(-(z**2) / 2)[:, None], axis=0).sum()
    assert fit.log_likelihood == pytest.approx(total, abs=0.1)


def test_a_normal_cost_that_would_diverge_names_the_distribution_that_does_not():
    city = ul.routes.generate_city(4, kept=1.0, seed=0)
    rng, parts = np.random.default_rng(0), []
    for length in -4 * np.exp(1.2 * rng.normal(size=60)):
        model = ul.routes.RouteModel.of(city, {"length_km": length, "constant": -1.4})
        parts += model.sample(*rng.choice(city.links.values, (2, 15)), seed=rng)
    trips = ul.routes.Trips.of(city, parts)
    trips.columns["person"] = np.arange(900) // 15
    plain = ul.routes.fit(trips, "length_km,constant", fixed={"constant": -1.4})
    with pytest.raises(ul.UnboundedError, match="avoids that: --log-normal length_km"):
        analyse.random_weights(plain, by="person")
    fit = analyse.random_weights(plain, by="person", log_normal="length_km")
    assert abs(fit.weights[0] + 4 * np.exp(0.72)) < 3 * fit.std_errors[0]
    assert not fit.diverging.any()


def test_a_model_too_large_to_solve_for_each_draw_needs_their_number(walkers, monkeypatch):
    fit = walkers.fit(walkers.episodes([1.0, -1.0, 0.5], 30))
    monkeypatch.setattr("ulterior.imitate.maxent.steps._MOST_SWEPT", 1000)
    with pytest.raises(ul.InputError, match="--draws"):
        analyse.random_weights(fit, "mud")
    assert analyse.random_weights(fit, "mud", draws=4).draws == 4


def test_a_weight_that_ran_off_is_still_unbounded():
    table = shoppers()[0].table
    never = (table["taken"] == 0) & (table["set"] % 7 == 0)
    model = MODEL | {"features": MODEL["features"] | {"never": "never"}}
    fit = analyse.random_weights(ul.fit_panel(table | {"never": 1 * never}, model), "quality")
    assert fit.unbounded == ("never",)
    assert np.isfinite(np.delete(fit.std_errors, 3)).all()


def test_errors_stay_clustered_by_what_holds_the_people():
    """Each household is one person's choices twice over, so it tells no more than that person."""
    table, options = shoppers()[0].table, {"errors": "robust", "groups": ["home", "person"]}
    table = table | {"home": table["person"]}
    twins = {name: np.tile(column, 2) for name, column in table.items()}
    for name in "person", "set":
        twins[name] = np.append(table[name], table[name] + 10_000)
    fits = (
        ul.fit_panel(table, MODEL, **options),
        ul.fit_panel(twins, MODEL, **options, cluster="home"),
    )
    for mix in analyse.random_weights, analyse.latent_classes:
        once, twice = (mix(fit, vary="quality", by="person") for fit in fits)
        np.testing.assert_allclose(twice.std_errors, once.std_errors, rtol=0.01)
        assert "by home" in analyse.bootstrap(twice, 2).summary()


def test_a_correlation_at_its_edge_is_not_taken_as_sure():
    plains = (Shoppers(moments=(-1.5, 1, 0.5, 0, 0, 0), seed=seed).fit for seed in range(4))
    fits = [analyse.random_weights(fit, ["price", "quality"], correlated=True) for fit in plains]
    assert any(abs(fit.weights[-1]) > 0.999 for fit in fits)
    assert all(fit.std_errors[-1] > 0.2 for fit in fits)
    assert all(analyse.likelihood_ratio(fit.pooled, fit).p_value > 0.01 for fit in fits)
    assert all(analyse.ratios(fit, "size")["low_95"][2:].min() >= 0 for fit in fits)


def test_a_weight_that_is_not_fixed_for_all_cannot_be_random():
    model = MODEL | {"features": MODEL["features"] | {"double": "2 * price"}}
    with pytest.raises(ul.InputError, match="price and double"):
        analyse.random_weights(ul.fit_panel(shoppers()[0].table, model))


def test_held_out_files_are_read_with_the_columns_that_a_population_needs(cli, tmp_path):
    table = shoppers()[0].table
    table = table | {"home": table["person"] // 2, "day": table["set"] % 3}
    ul.io.write_table(table, rows := tmp_path / "rows.csv")
    ul.fit_panel(rows, MODEL, groups=["home", "day"]).save(plain := tmp_path / "plain")
    for name, *more in [("groups", "day"), ("drift", "--along", "day"), ("random", "--by", "home")]:
        out = tmp_path / name
        assert cli(name, plain, *more, "--vary", "quality", "--out", out).code == 0
        scored = json.loads(cli("check", out, rows, "--json").out)
        assert scored["log_likelihood"][0] == pytest.approx(ul.load(out).log_likelihood, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": "prize"}, "Did you mean 'price'"),
        ({"log_normal": "prize"}, "Did you mean 'price'"),
        ({"draws": 3}, "draws"),
        ({"draws": 10**9}, "limit is 65,536"),
        ({"by": "town"}, "town"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ul.InputError, match=message):
        analyse.random_weights(shoppers()[0].fit, **options)


def test_electricity_agrees_with_xlogit(real_data):
    """xlogit 0.2.7 with 500 Halton draws. So few leave its own weights about an error out."""
    model = Path(__file__).parents[2] / "examples" / "models" / "electricity.toml"
    fit = analyse.random_weights(ul.fit_panel(real_data / "electricity" / "choices.csv", model))
    theirs = [
        -0.994,
        -0.226,
        2.294,
        1.623,
        -9.571,
        -9.588,
        0.217,
        0.389,
        1.822,
        1.227,
        2.415,
        1.401,
    ]
    assert (np.abs(fit.weights - theirs) < 1.3 * fit.std_errors).all()
    assert fit.simulation_error < 0.1
