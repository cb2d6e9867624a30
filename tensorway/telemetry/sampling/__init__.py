"""The sampling daemon, a child process of the agent that measures GPUs, networks and CPUs.

`process` runs in the agent, `daemon` and the samplers run in the child, and both use `sampler`. The
child touches none of the agent's state, so the agent keeps running if it fails.
"""
