"""GPS traces, and the routes behind them.

`traces` holds the fixes, and `simulation` makes some up. `candidates` finds the links near each.
`matching` is the way in to map matching: `cleaning` prepares the fixes, `costs` and `ends` weigh
routes, `viterbi` searches for them in a `lattice`, and `decoding` reads off the best with its
probabilities. `matcher` runs that on all threads. `fits` sums over the routes instead, with the
chances of the `fixes` and of their `spacing`.
"""
