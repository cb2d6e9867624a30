"""The agent: the daemon on each node, which has the authoritative record of its memory and locks.

`clients` serves local processes, `ranks` holds what they attached, `runs` carries out the
coordinator's commands, `workers` moves the bytes in child processes, and `jobs` loads and saves
files. All of its state belongs to one asyncio loop. It may import the backends and the client, but
not the coordinator.
"""
