"""Other ways of moving the same bytes, each set up as well as we know how.

Only benchmarks call them. They may import `rigs` and `support`.
"""
