from .solution import Solution as Solution
