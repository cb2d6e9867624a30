"""Linear programs, solved by HiGHS, for routing, placing and the lower bound.

HiGHS is slow to load, so import `highs` only inside the function that is about to solve a program.
This folder imports no pass.
"""
