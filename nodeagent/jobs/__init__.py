"""Loads and saves a job's tensors, in a child process that is an ordinary client of its agent.

It may import the client and `formats`, and does not touch the agent's ranks or locks.
"""
