"""Every kind of fit, crossed with every question. Each refusal is listed here with its reason."""

from functools import cache

import numpy as np
import pytest
from matplotlib.figure import Figure

import ulterior as ul
from ulterior import analyse
from ulterior.report.page import plots_of

N = 48


@cache
def plain(model):
    """Return a small fit with features a and b, which keeps the columns half, day and pair."""
    rng, people = np.random.default_rng(0), np.arange(N)
    kept = {"half": people % 2, "day": people % 3, "pair": people // 2}
    tastes = np.where(people // 2 % 2, 0.5, 2.5)
    if model in ("routes", "gaps", "gps"):
        city, routes = ul.routes.generate_city(3, kept=1.0, seed=0), []
        city.link_attributes.update(a=city.link_attributes["length_km"] * 4)
        city.link_attributes.update(b=np.ones(len(city.links)))
        for taste in tastes[::2]:
            truth = ul.routes.RouteModel.of(city, {"a": -2 * taste, "b": -1.3})
            routes += truth.sample(*rng.choice(city.links.values, (2, 10)), seed=rng)
        seen = ul.routes.Trips.of(city, routes)
        if model == "gaps":
            seen = ul.routes.Sightings.of(city, [r[:1] + r[1:][::-1][::2][::-1] for r in routes])
        seen.columns.update({name: column.repeat(5) for name, column in kept.items()})
        if model == "gps":
            seen = ul.routes.simulate_traces(seen, 150, 5, seed=0)
        return ul.routes.fit(seen, "a,b")
    if model == "one-shot":
        x = rng.normal(size=(2, N, 10))
        table = {name: column.repeat(10) for name, column in kept.items()}
        table |= {"episode": people.repeat(10), "step": np.tile(range(10), N)}
        table |= {"a": x[0].ravel(), "b": x[1].ravel()}
        table["action"] = 1 * (rng.logistic(size=(N, 10)) > tastes[:, None] * x[0] + x[1]).ravel()
        features = {"a": {1: "a"}, "b": {1: "b"}}
        return ul.fit_panel(table, {"discount": 0, "features": features}, groups=list(kept))
    timing = {"discount": 0.7, "horizon": 10 if model == "horizon" else None}
    mdp = ul.MDP(rng.dirichlet(np.ones(3), (3, 2)), **timing, start=np.full(3, 1 / 3))
    features, episodes = rng.normal(size=(3, 2, 2)), []
    for taste in tastes:
        policy = ul.soft_value_iteration(mdp.replace(rewards=features @ [-taste, -1])).policy
        episodes += ul.simulate(mdp, policy, 1, steps=10, seed=rng)
    log = ul.Demonstrations(*zip(*episodes, strict=True), groups=kept)
    if model == "neural":
        return ul.imitate.neural_irl(
            mdp, {"a": features[..., 0], "b": features[..., 1]}, log, hidden=(2,), seed=0
        )
    mdp = ul.count_mdp(log, **timing) if model == "counted" else mdp
    return ul.maxent_irl(mdp, features, log, names=["a", "b"])


POPULATIONS = {
    "plain": lambda fit: fit,
    "groups": lambda fit: analyse.by_group(fit, "half", "a"),
    "drift": lambda fit: analyse.drift(fit, "a", along="day", knots=2),
    "drift by step": lambda fit: analyse.drift(fit, "a", knots=2),
    "classes": lambda fit: analyse.latent_classes(fit, vary="a", by="pair", starts=1),
    "random": lambda fit: analyse.random_weights(fit, "a", by="pair", log_normal="a", draws=6),
}
KINDS = [
    (model, population)
    for model in ("endless", "horizon", "counted", "one-shot", "routes")
    for population in POPULATIONS
    if population != "drift by step" or model in ("endless", "horizon")
]
KINDS += [("neural", "plain"), ("gaps", "plain"), ("gaps", "groups"), ("gps", "plain")]


def plots(fit, _):
    return [plot.draw(ax=Figure().add_subplot()) for plot in plots_of(fit).values()]


def over(span):
    return lambda fit, _: analyse.what_if(fit, change="b * 1.1", over=span)


QUESTIONS = {
    "check": lambda fit, _: analyse.check(fit, folds=2),
    "held out": lambda fit, _: analyse.check(fit, held_out(fit)),
    "feature counts": lambda fit, _: analyse.feature_counts(fit),
    "action shares": lambda fit, _: analyse.action_shares(fit),
    "choice rates": lambda fit, _: analyse.choice_rates(fit),
    "compare": lambda fit, _: analyse.compare([getattr(fit, "pooled", fit), fit]),
    "test": lambda fit, _: analyse.likelihood_ratio(simpler(fit), fit),
    "ratios": lambda fit, _: analyse.ratios(fit, "b"),
    "bootstrap": lambda fit, _: analyse.bootstrap(fit, 2),
    "discount": lambda fit, _: analyse.profile_discount(fit),
    "welfare": lambda fit, _: analyse.what_if(fit, scale={"b": 1.1}, per="b"),
    "long run": over("long-run"),
    "episode": over("episode"),
    "step": over("step"),
    "observed": over("observed"),
    "sweep": lambda fit, _: analyse.sweep(fit, "b", [-2, -1.5]),
    "elasticities": lambda fit, _: analyse.elasticities(fit, "b"),
    "groups": lambda fit, _: analyse.by_group(fit, "day", "b"),
    "drift": lambda fit, _: analyse.drift(fit, "b", along="half"),
    "classes": lambda fit, _: analyse.latent_classes(fit, vary="b", starts=1),
    "random": lambda fit, _: analyse.random_weights(fit, "b", log_normal="b", draws=4),
    "plots": plots,
    "report": lambda fit, folder: ul.report.write_page(fit, folder / "page.html"),
}


def held_out(fit):
    sample = fit.sample_of()
    return sample.repeated(sample.units.copies)


def simpler(fit):
    if hasattr(fit, "pooled"):
        return fit.pooled
    return fit.refit(fixed={"b": -1.5}) if hasattr(fit, "fixed") else fit


ON_NETWORKS = "routes", "gaps", "gps"
WITH_WEIGHTS = "compare test ratios bootstrap discount welfare groups drift classes random"


def reason_to_refuse(model, population, question):
    reasons = {
        "no weights": model == "neural" and question in WITH_WEIGHTS.split(),
        "no states": model in ON_NETWORKS and question in ("choice rates", "discount"),
        "no long run": model in ON_NETWORKS and question == "long run",
        "no clock": model in ON_NETWORKS and question == "step",
        "no future": model == "one-shot" and question == "discount",
        "no next state": model == "one-shot" and question == "step",
        "never end": model in ("endless", "counted", "neural") and question == "episode",
        "No one policy": (model, population, question) == ("endless", "drift by step", "step"),
        "could be anything": (population, question) == ("classes", "test"),
        "no product": population in ("classes", "random")
        and question in ("groups", "drift", "classes", "random"),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


@pytest.mark.filterwarnings("ignore::ulterior.ConvergenceWarning")
@pytest.mark.parametrize(("model", "population"), KINDS)
def test_each_question_is_answered_or_has_no_meaning(model, population, tmp_path, monkeypatch):
    monkeypatch.setattr("ulterior.analyse.discount._GRID", (0.6,))
    POPULATIONS[population](plain(model)).save(tmp_path / "fit")
    fit = ul.load(tmp_path / "fit")
    for question, ask in QUESTIONS.items():
        if reason := reason_to_refuse(model, population, question):
            with pytest.raises(ul.InputError, match=reason):
                ask(fit, tmp_path)
        elif hasattr(answer := ask(fit, tmp_path), "table"):
            columns = map(np.asarray, answer.table().values())
            assert any(np.isfinite(each).any() for each in columns if each.dtype.kind == "f"), (
                question
            )
    page = (tmp_path / "page.html").read_text()
    assert "Observed and expected" in page
    assert "could not be checked" not in page
