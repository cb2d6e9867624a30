"""Real processes in network namespaces, under a seeded schedule of faults.

It signals only processes that it started, and cuts only links that it made.
"""
