"""The sampling daemon: a process beside the agent that measures GPUs, networks and CPUs."""
