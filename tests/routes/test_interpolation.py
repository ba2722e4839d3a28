"""Values interpolated in a traveller's number, against a solve of the network for each."""

import numpy as np
import pytest

import ulterior as ul
from ulterior.routes import Ends, RouteModel
from ulterior.routes.varied.travel import IteratedTravel

CITY, COUNT = ul.routes.generate_city(4, seed=0), 500
RNG = np.random.default_rng(0)
PEOPLE = {"income": RNG.lognormal(0, 0.4, COUNT), "peak": RNG.integers(2, size=COUNT)}
WEIGHTS = {"length_km": -12, "length_km/income": -3, "left_turn*peak": -1}


@pytest.fixture
def both_ways(monkeypatch):
    """Gives an answer as it is, whether that took any iteration, and then by iteration alone."""

    def ask(question):
        solves, solution = [], IteratedTravel._solution
        with monkeypatch.context() as patch:
            patch.setattr(IteratedTravel, "_solution", lambda *a: solves.append(1) or solution(*a))
            found = question()
        with monkeypatch.context() as patch:
            patch.setattr("ulterior.routes.varied.methods._SOLVES_FOR_AN_INTERPOLATION", np.inf)
            return found, bool(solves), question()

    return ask


def pairs(ends):
    generator = np.random.default_rng(1)
    return [generator.choice(CITY.labels(p).values, COUNT) for p in (ends.origin, ends.destination)]


@pytest.mark.filterwarnings("ignore:No route joins")
@pytest.mark.parametrize(
    ("ends", "weights", "is_sharp"),
    [
        (Ends(), WEIGHTS, False),
        (Ends("node", "node"), WEIGHTS, False),
        (Ends("link", "node", first_arrival=True), WEIGHTS, False),
        (Ends(), {"length_km": -900, "left_turn*income": -200}, True),
    ],
)
def test_values_flows_and_totals(both_ways, ends, weights, is_sharp):
    model = RouteModel.of(CITY, weights, ends, columns=PEOPLE).changed(close=[3, 8])
    demands = np.arange(COUNT) % 3
    found, iterated, exact = both_ways(lambda: model.flows(*pairs(ends), demands, columns=PEOPLE))
    assert iterated == is_sharp
    values = (each.pairs["expected_utility"] for each in (found, exact))
    np.testing.assert_allclose(*values, atol=1e-9)
    np.testing.assert_allclose(found.links["flow"], exact.links["flow"], atol=1e-7)
    assert found.features == pytest.approx(exact.features, 1e-9)


def test_one_absurd_number_leaves_the_others_exact(both_ways):
    people = PEOPLE | {"income": np.append(1e-9, PEOPLE["income"][1:])}
    model = RouteModel.of(CITY, WEIGHTS, columns=people)
    found, _, exact = both_ways(lambda: model.flows(*pairs(model.ends), columns=people))
    values = (each.pairs["expected_utility"] for each in (found, exact))
    np.testing.assert_allclose(*values, atol=1e-8)


def test_a_fit_and_its_errors(both_ways):
    truth = RouteModel.of(CITY, WEIGHTS, columns=PEOPLE)
    trips = truth.sample(*pairs(truth.ends), columns=PEOPLE, seed=0)
    found, _, exact = both_ways(lambda: ul.routes.fit(trips, list(WEIGHTS), errors="robust"))
    np.testing.assert_allclose(found.weights, exact.weights, 1e-6)
    np.testing.assert_allclose(found.std_errors, exact.std_errors, 1e-5)
    assert both_ways(lambda: found.log_probabilities_of(trips).sum()) == pytest.approx(
        (exact.log_likelihood, False, exact.log_likelihood)
    )
