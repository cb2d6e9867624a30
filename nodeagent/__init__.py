"""The agent: one node's daemon, which holds the truth about that node's memory and locks.

`clients` serves local processes, `ranks` holds what they attached, `runs` obeys the coordinator,
and `workers` moves the bytes in child processes. Its state belongs to one asyncio loop. It may
import the backends and the client, but not the coordinator.
"""
