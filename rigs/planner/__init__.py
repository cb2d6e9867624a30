"""Topologies and layouts for the planner, an interpreter of its programs, and checks of its plans.

Tests and benchmarks import it. It starts no process and opens no socket.
"""
