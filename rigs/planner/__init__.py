"""Topologies and layouts for the planner, and an interpreter of its programs.

It starts no process and opens no socket.
"""
