"""Speed and memory, each beside its limit or peer in the same run.

Each module with a `main` is one benchmark. They may import `rigs`, and never the tests.
"""
