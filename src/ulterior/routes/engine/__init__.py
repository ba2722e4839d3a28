"""What `routes.equations` states, computed exactly on large networks.

`journeys` turns a network into a `graph` of states. `ordering` and `tree` plan its sparse
factorisation, and `elimination` carries it out with the products of `dense`. From the factors,
`sums` gives values and flows, `paths` samples routes, and `search` finds the likeliest.
"""
