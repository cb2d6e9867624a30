"""One try at a copy, from Prepare to Commit.

It sends commands to agents and takes their reports. It may import `resolve` and `registry`.
"""
