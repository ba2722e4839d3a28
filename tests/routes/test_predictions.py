"""Routes, samples, destinations and changes, against listing every route."""

from collections import Counter

import numpy as np
import pytest
from routes.oracles import (
    EVERY_ENDS,
    WITH_TURNS,
    WITHOUT_TURNS,
    Dense,
    random_network,
    random_pairs,
)
from scipy import stats

from ulterior import InputError
from ulterior.routes import Ends, Network, RouteModel, Trips

every_model = pytest.mark.parametrize(
    ("ends", "weights"), [(e, w) for e in EVERY_ENDS for w in (WITH_TURNS, WITHOUT_TURNS)], ids=str
)


def _journeys(network, weights, ends, count):
    """Return some pairs that a route joins, and the dense sums of each."""
    pairs = np.array(random_pairs(network, ends, count, 0, apart=True))
    dense = [Dense(network, weights, ends, *pair) for pair in pairs.T]
    joined = [journey.total > 0 for journey in dense]
    return pairs[:, joined], [journey for journey in dense if journey.total > 0]


@every_model
@pytest.mark.parametrize("bonus", [0, 2.2])
def test_likely_routes_are_the_best_of_all_routes(ends, weights, bonus):
    network = random_network(4)
    lengths = network.link_attributes["length"].copy()
    lengths[[0, 3]] = [0.5 - bonus, 0.5 + bonus]  # With the bonus, one link has a positive reward.
    network = network.with_attributes({"length": lengths})
    model, (pairs, dense) = (
        RouteModel.of(network, weights, ends),
        _journeys(network, weights, ends, 6),
    )
    for k in (1, 8):
        found = model.likely_routes(*pairs, k)
        chances, first = found.columns["probability"], np.flatnonzero(found.columns["rank"] == 1)
        np.testing.assert_allclose(np.exp(model.log_probabilities(found)), chances)
        for journey, routes in zip(dense, np.split(np.arange(len(found)), first[1:]), strict=True):
            listed = journey.routes(0.5 * chances[routes].min())
            assert len({tuple(found[route]) for route in routes}) == len(routes)
            np.testing.assert_allclose(chances[routes], sorted(listed.values())[::-1][:k])


@every_model
def test_sampled_routes_have_the_right_frequencies(ends, weights):
    network = random_network(5)
    pairs, dense = _journeys(network, weights, ends, 3)
    drawn = RouteModel.of(network, weights, ends).sample(*pairs, 3000, seed=0)
    for number, journey in enumerate(dense):
        seen = Counter(tuple(drawn[trip]) for trip in range(3000 * number, 3000 * (number + 1)))
        for route, chance in journey.routes(0.003).items():
            assert stats.binomtest(seen[route], 3000, min(chance, 1)).pvalue > 1e-5


@every_model
def test_destination_probabilities_follow_bayes_rule(ends, weights):
    network, begun, prior = random_network(6), [0, 1], np.array([1.0, 2.0, 3.0, 4.0])
    table = RouteModel.of(network, weights, ends).destination_probabilities(
        Trips.of(network, [begun]), [1, 2, 3, 5], prior
    )
    dense = [Dense(network, weights, ends, 0, goal) for goal in [1, 2, 3, 5]]
    joint = prior * [j.first[0] * j.arcs[0, 1] * (j.sums @ j.last)[1] / j.total for j in dense]
    found = table["probability"][np.argsort(table["destination"])]
    np.testing.assert_allclose(found, joint / joint.sum(), atol=1e-12)
    assert (np.diff(table["probability"]) <= 0).all()


def test_closing_and_changing_links_is_solving_the_changed_network():
    network, pairs = random_network(7), ([0, 2, 4], [3, 5, 1])
    model = RouteModel.of(network, WITH_TURNS)
    before = model.flows(*pairs)
    after = model.changed(close=[8], attributes={"length": {2: 3.0}}).flows(*pairs)
    lengths = np.where(np.arange(14) == 2, 3.0, network.link_attributes["length"])
    rebuilt = Network.of(network.tails, network.heads, {"length": lengths})
    new = [
        Dense(rebuilt, WITH_TURNS, Ends(), *pair, closed=[8]) for pair in zip(*pairs, strict=True)
    ]
    old = [Dense(network, WITH_TURNS, Ends(), *pair) for pair in zip(*pairs, strict=True)]
    compared = after.compared_with(before)
    change = sum(a.flows - b.flows for a, b in zip(new, old, strict=True))
    np.testing.assert_allclose(compared.links["flow_change"], change, atol=1e-12)
    gain = [np.log(a.total / b.total) for a, b in zip(new, old, strict=True)]
    np.testing.assert_allclose(compared.pairs["expected_utility_change"], gain, atol=1e-12)
    np.testing.assert_array_equal(model.flows(*pairs).links["flow"], before.links["flow"])


@pytest.fixture
def fork():
    attributes = {"length": [1, 1, 2, 1], "road": ["main", "main", "side", "main"], "toll": [0] * 4}
    network = Network.of("sppq", "pqqt", attributes, links=["in", "a", "b", "out"])
    return RouteModel.of(network, {"length": -1, "road=side": 0.5})


def test_an_attribute_of_turns_can_change(fork):
    network = fork.network.with_attributes({"wait": np.zeros(4)}, "turn")
    model = RouteModel.of(network, {"wait": -1}).changed(
        attributes={"wait": {("in", "a"): np.log(3)}}
    )
    np.testing.assert_allclose(model.flows("in", "out", 4).links["flow"], [4, 1, 3, 4])


def test_demand_that_is_cut_off_is_reported_and_left_out(fork):
    shut = fork.changed(close=["a", "b"])
    with pytest.warns(UserWarning, match="No route joins 1 pair"):
        flows = shut.flows(["in", "a"], "out", [5, 2])
    assert flows.unserved == 5
    np.testing.assert_allclose(flows.links["flow"], [0, 2, 0, 2])
    assert shut.log_probabilities(Trips.of(fork.network, [["in", "a", "out"]]))[0] == -np.inf
    with pytest.raises(InputError, match="from link 'in' to link 'out': there is none"):
        shut.likely_routes("in", "out")


def test_there_may_be_fewer_routes_than_were_asked_for(fork):
    assert len(fork.likely_routes("in", "out", count=10)) == 2


def test_a_score_counts_exact_routes_and_overlap_by_weight(fork):
    trips = Trips.of(fork.network, [["in", "a", "out"], ["in", "b", "out"], ["b"]]).weighted(
        [2, 1, 1]
    )
    score, take_a = fork.score(trips, "length"), 1 / (1 + np.exp(-0.5))
    assert score.trips["exact"].tolist() == [True, False, True]
    assert (score.exact, score.overlap) == (0.75, (2 + 2 / 4 + 1) / 4)
    assert score.log_probability == pytest.approx(np.log(take_a**2 * (1 - take_a)) / 4)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: m.flows("in", "uot"), "no link 'uot'. Did you mean 'out'"),
        (lambda m: m.flows(["in"] * 2, ["out"] * 3), "2 origins and 3 destinations"),
        (lambda m: m.flows("in", "out", -1), "demands must be"),
        (lambda m: m.likely_routes("in", "out", 0), "count is 0"),
        (lambda m: m.sample("out", "in"), "there is none"),
        (lambda m: m.between("node", "node").sample("p", "p"), "the same node"),
        (lambda m: m.changed(close="c"), "no link 'c'"),
        (lambda m: m.changed(attributes={"toll": {"a": 1}}), "does not use toll"),
        (lambda m: m.changed(attributes={"road": {"a": "lane"}}), "No link had road 'lane'"),
        (lambda m: m.changed(attributes={"length": {"a": None}}).flows("in", "out"), "blank"),
    ],
)
def test_a_bad_question_gets_its_cause(fork, ask, message):
    with pytest.raises(InputError, match=message):
        ask(fork)
