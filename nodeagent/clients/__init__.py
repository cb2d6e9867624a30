"""The local socket, and the connection of each client process.

It passes clients' requests to `ranks`, `runs` and the coordinator.
"""
