"""What can be said of a plan before it runs: its predicted time, and a lower bound.

`tensorway plan`, tests and benchmarks call it, and the verifier uses `wiring`. No pass imports it.
`report` and the bounds may import the passes, but `simulator` and `wiring` may not.
"""
