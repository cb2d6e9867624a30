"""Finds the agent, builds requests, and carries them over the agent's socket.

It deals in messages, and knows nothing of the user's arrays.
"""
