"""What can be said of a plan before it runs: its predicted time, and a lower bound.

`tensorway plan`, tests and benchmarks call it. It may import the passes, and no pass imports it.
"""
