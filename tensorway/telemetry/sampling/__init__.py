"""The sampling daemon: a process beside the agent that measures GPUs, networks and CPUs.

It touches none of the agent's state, so the agent goes on if it fails.
"""
