"""GPS traces, and the routes behind them.

`traces` holds the fixes, and `simulation` makes some up. `candidates` finds the links near each.
`matching` is the way in to map matching: `cleaning` prepares the fixes, `costs` and `ends` weigh
routes, and `matcher` runs `viterbi`'s search, whose `lattice` gives the probabilities.
"""
