"""Clusters, doubles and oracles that tests and benchmarks share. None of it is installed.

It may import the product, and never a test or a benchmark.
"""
