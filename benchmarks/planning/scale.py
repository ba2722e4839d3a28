"""Builds and solves a random model of ten million states, holding on to its input throughout."""

import ulterior as ul
from benchmarks.harness import best_time, seconds
from benchmarks.planning.models import garnet

transitions, rewards, discount = garnet(10_000_000, n_actions=4, n_successors=3)
building, mdp = best_time(lambda: ul.MDP(transitions, rewards, discount=discount), 1, warm=False)
solving, found = best_time(lambda: ul.solve(mdp), 1, warm=False)
assert found.error_bound <= 1e-6
print(f"{mdp}: built in {seconds(building)}, solved in {seconds(solving)} ({found.method})")
