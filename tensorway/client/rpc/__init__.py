"""Requests to the agent, and the socket that carries them.

It knows messages, and nothing of the user's arrays.
"""
