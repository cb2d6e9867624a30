"""Linear programs, solved by HiGHS, for routing, placing and the lower bound.

Import it only where a program is about to be solved, since HiGHS is slow to load. It imports no
pass.
"""
