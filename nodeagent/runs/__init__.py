"""This node's part in each attempt: take the locks, run the workers, and commit.

It may import `ranks` and `workers`, and reaches clients only through their ranks.
"""
