"""Runs the real vLLM on CPUs, for tests and benchmarks. It needs the environment `.venv-engines`.

`requirements.txt` pins that environment, and the Makefile builds it.
"""
