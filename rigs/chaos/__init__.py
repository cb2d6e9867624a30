"""Real processes in network namespaces, under a seeded sequence of faults.

It signals only processes that it started, and cuts only links that it made.
"""
