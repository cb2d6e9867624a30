"""Starts a coordinator and its agents: on this machine, under torchrun, or on Ray.

Daemons run as child processes, so it imports neither of them.
"""
