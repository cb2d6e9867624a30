"""Starts a coordinator and its agents on this machine, under torchrun, or on Ray.

The daemons run as child processes, so this package imports neither `coordinator` nor `nodeagent`.
Only `parent_watch` runs inside a daemon.
"""
