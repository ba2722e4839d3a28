"""Planning in a model that varies with the step equals that with its states copied."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from timed_worlds import WORLDS, A, H, S, TimedWorld, on_time

import ulterior as ul
from ulterior.core.errors import InputError
from ulterior.plan import equations

each_world = pytest.mark.parametrize("world", WORLDS, ids=lambda world: "+".join(world.parts))


@each_world
@pytest.mark.parametrize(
    "solver", [ul.solve, ul.plan.policy_iteration, lambda mdp: ul.soft_value_iteration(mdp, 0.6)]
)
def test_values_and_policies(world, solver, segments):
    ours, copied = solver(world.mdp), solver(world.copied)
    assert_allclose(ours.values, copied.values[:S], atol=1e-12)
    assert_allclose(ours.q, copied.q[:S], atol=1e-12)
    assert_allclose(ours.policy.probabilities(), on_time(copied.policy.probabilities()), atol=1e-12)


@pytest.mark.parametrize("what", ["reward", "value"])
def test_a_grid_is_drawn_at_time_0(what):
    world = TimedWorld()
    ours = ul.report.plot_grid(ul.solve(world.mdp), what, shape=(1, S))
    copied = ul.report.plot_grid(ul.solve(world.copied), what, shape=(H, S))
    assert_allclose(ours.images[0].get_array()[0], copied.images[0].get_array()[0])


def test_the_history_holds_the_last_steps():
    world = TimedWorld()
    ours, copied = (ul.plan.backward_induction(m, history=True) for m in (world.mdp, world.copied))
    for left, (mine, its) in enumerate(zip(ours.history, copied.history, strict=True), 1):
        assert_allclose(mine.q, its.q.reshape(H, S, A)[H - left], atol=1e-12)
        assert_allclose(ul.solve(mine.mdp).values, mine.values)


@each_world
def test_evaluation_occupancy_and_simulation(world):
    policy = ul.soft_value_iteration(world.mdp, 3).policy
    spread = policy.probabilities().reshape(H * S, A)
    for temperature in 0, 0.5:
        expected = ul.evaluate_policy(world.copied, spread, temperature).values[:S]
        assert_allclose(ul.evaluate_policy(world.mdp, policy, temperature).values, expected)
    visits = on_time(ul.occupancy(world.copied, spread, "per-step"))
    assert_allclose(ul.occupancy(world.mdp, policy, "per-step"), visits, atol=1e-14)
    log, counts = ul.simulate(world.mdp, policy, 20_000, seed=0), np.zeros((H, S, A))
    np.add.at(counts, (log.steps, log.states, log.actions), 1)
    assert_allclose(counts[:, :-1] / 20_000, visits[:, :-1], atol=0.012)
    moved = log.next_states >= 0
    places = log.steps[moved], log.states[moved], log.actions[moved]
    assert world.moves[*places, log.next_states[moved]].min() > 0
    assert not world.closed[places].any()


@each_world
def test_exact_policy_gradients_reach_the_optimum(world):
    best = world.start @ ul.solve(world.copied).values[:S]
    assert ul.learn.train_exactly(world.mdp).value == pytest.approx(best, abs=1e-6)


def test_the_exact_gradient_of_a_policy_that_ignores_time():
    world, seen = TimedWorld(), np.random.default_rng(0).normal(size=(S, 2))
    with pytest.warns(UserWarning, match="still rising"):
        found = ul.learn.train_exactly(
            world.mdp, observations=seen, policy="linear", max_iterations=2, seed=0
        )
    expected = ul.learn.exact_gradient(world.copied, found.parametric, np.tile(seen, (H, 1)))
    assert_allclose(ul.learn.exact_gradient(world.mdp, found.parametric, seen), expected, 1e-5)
    assert world.start @ ul.evaluate_policy(world.mdp, found.policy).values == pytest.approx(
        found.value
    )


@pytest.mark.parametrize("parts", [("transitions", "features", "final values"), ()])
def test_the_simulation_lemma(parts):
    true, model = TimedWorld(("transitions", "final values")), TimedWorld(parts, seed=1)
    policy = ul.soft_value_iteration(true.mdp).policy
    ours = ul.learn.simulation_lemma(true.mdp, model.mdp, policy)
    copied = ul.learn.simulation_lemma(true.copied, model.copied, np.reshape(policy, (H * S, A)))
    assert [ours.difference, ours.identity] == pytest.approx([copied.difference] * 2)
    assert abs(ours.difference) <= ours.tight_bound <= ours.bound


def test_a_guarantee_from_counts_takes_known_rewards_by_step():
    world = TimedWorld(("features",))
    log = ul.simulate(world.mdp, np.full((S, A), 1 / A), 20_000, start=np.ones(S) / S, seed=0)
    counted = ul.model.count_mdp(log, discount=0.9, horizon=H)
    plan = ul.learn.plan_from_counts(counted, rewards=world.rewards)
    assert (plan.lower <= ul.evaluate_policy(world.mdp, plan.policy).values).all()
    assert (ul.solve(world.mdp).values <= plan.upper).all()
    assert (plan.upper - plan.lower).max() < np.ptp(world.rewards) * H / 2
    with pytest.raises(InputError, match="never reached"):
        ul.learn.plan_from_counts(counted.replace(final_values=np.ones(S)))


def test_the_equations_take_final_values_and_one_step_at_a_time():
    world = TimedWorld(("final values",))
    arrays = equations.arrays_of(world.mdp)
    assert_allclose(equations.value_iteration(arrays, H), ul.solve(world.copied).q[:S])
    expected = ul.soft_value_iteration(world.copied).values[:S]
    assert_allclose(equations.soft_value_iteration(arrays, H)[0], expected)
    world = TimedWorld()
    with pytest.raises(InputError, match="one step at a time"):
        equations.arrays_of(world.mdp)
    values = world.final
    for step in reversed(range(H)):
        values = equations.soft_backup(equations.arrays_of(world.mdp.at(step)), values)[0]
    assert_allclose(values, ul.soft_value_iteration(world.copied).values[:S])


def test_final_values_by_hand():
    moves = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]
    mdp = ul.MDP(moves, [[1, 0], [0, 0]], horizon=3, final_values={"b": 10}, states="ab")
    assert_allclose(ul.solve(mdp).values, [12, 10])
    once = ul.soft_value_iteration(mdp.replace(horizon=1), 2)
    assert_allclose(once.q, [[1, 10], [10, 10]])
    assert_allclose(once.values, 2 * np.log(np.exp(once.q / 2).sum(axis=1)))


def test_every_form_of_arrays_gives_the_same_model():
    world = TimedWorld(("transitions", "features"))
    moves, rewards = world.moves, world.rewards
    of_moves = np.repeat(rewards[..., None], S, axis=-1)

    def stacked(arrays):
        return [sparse.csr_array(each.reshape(S * A, S)) for each in arrays]

    def by_action(arrays):
        return [[sparse.csr_array(each[:, action]) for action in range(A)] for each in arrays]

    named = [dict(enumerate(each.transpose(1, 0, 2))) for each in moves]
    for given in moves.tolist(), list(moves), stacked(moves), by_action(moves), named:
        for earned in rewards.tolist(), rewards[..., None], of_moves, stacked(of_moves):
            mdp = ul.MDP(given, earned, discount=0.9, horizon=H)
            assert_allclose(ul.solve(mdp).values, ul.solve(world.copied).values[:S])
    by_state = ul.MDP(moves[0], rewards[:, :, :1], horizon=H)
    assert_array_equal(by_state.rewards, np.repeat(rewards[:, :, :1], A, axis=2))
    assert_array_equal(by_state.replace(rewards=rewards).rewards, rewards)
    assert_array_equal(WORLDS[0].mdp.replace(rewards=WORLDS[0].rewards).rewards, WORLDS[0].rewards)


def test_only_what_varies_is_kept(tmp_path):
    TimedWorld().mdp.save(tmp_path / "mdp")
    mdp = ul.load(tmp_path / "mdp")
    assert mdp.layers.tolist() == [0, 1, 1, 0, 2]
    assert_allclose(ul.solve(mdp).values, ul.solve(TimedWorld().copied).values[:S])
    assert not TimedWorld(("final values", "terminal")).mdp.varies
    assert TimedWorld(("availability",)).mdp.pair_rewards.ndim == 1


def test_rewards_that_could_be_by_step_or_by_move():
    moves, rewards = np.full((2, 2, 2), 0.5), np.arange(8.0).reshape(2, 2, 2)
    of_moves = ul.MDP(moves, rewards, horizon=2)
    assert_array_equal(of_moves.rewards, rewards.mean(axis=2))
    assert "(2, 2, 2, 1)" in of_moves.notes[0]
    assert_array_equal(ul.MDP(moves, rewards[..., None], horizon=2).rewards, rewards)
    with pytest.raises(InputError, match="by step or by move"):
        ul.MDP([moves, moves], rewards, horizon=2)


def test_a_state_may_lack_actions_at_steps_when_nothing_leads_to_it():
    moves = np.zeros((2, 3, 2, 3))
    moves[0, 0, 0, 0] = moves[0, 0, 1, 1] = moves[1, 0, 0, 0] = moves[1, 1, :, 2] = 1
    mdp = ul.MDP(moves, [[1, 0], [0, 0], [0, 0]], horizon=2, final_values=[0, 0, 5])
    assert_array_equal(mdp.start_distribution(), [1, 0, 0])
    assert ul.solve(mdp).values[0] == 5
    assert ul.soft_value_iteration(mdp).values[0] == pytest.approx(np.log(np.e**2 + 2 * np.e**5))
    assert "No episode can start in 2 states" in mdp.notes[0]
    with pytest.raises(InputError, match="state 1 has no action at the first step"):
        mdp.replace(start=1)
    with pytest.raises(InputError, match="at step 0, state 1, action 0 leads to state 2, which"):
        ul.MDP(moves[::-1], horizon=2)


WORLD = TimedWorld()
LEAKING = WORLD.moves * np.array([1, 1, 0.5, 1, 1])[:, None, None, None]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ul.MDP(WORLD.moves, discount=0.9), "for 5 steps, but there is no horizon"),
        (lambda: ul.MDP(WORLD.moves[0], WORLD.rewards, horizon=4), "rewards for 5 steps, but"),
        (lambda: ul.MDP(LEAKING, horizon=H), "step 2: the probabilities of state 0"),
        (lambda: ul.MDP([WORLD.moves[0], np.ones((2, 1, 2))], horizon=2), "At step 1"),
        (lambda: ul.MDP(WORLD.moves, WORLD.rewards * np.nan, horizon=H), "step 0: the reward"),
        (lambda: WORLD.mdp.replace(horizon=3), "transitions for 5 steps"),
        (lambda: WORLDS[-1].mdp.replace(horizon=None), "so give a horizon"),
        (lambda: WORLD.mdp.replace(final_values=[1, 2]), "one value for each of the 11"),
        (lambda: WORLD.mdp.replace(final_values={3: np.inf}), "state 3 has inf"),
        (lambda: WORLD.mdp.replace(final_values={11: 1}), "no state 11"),
        (lambda: WORLD.mdp.at(H), "no step 5"),
        (lambda: ul.evaluate_policy(WORLD.mdp, np.ones((S, A)) / A), "At step 0, .* unavailable"),
        (lambda: ul.occupancy(WORLD.mdp, np.ones((S, A)) / A), "At step 0, .* unavailable"),
        (lambda: ul.simulate(WORLD.mdp, np.ones((S, A)) / A, 1), "At step 0, .* unavailable"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(InputError, match=message):
        call()
