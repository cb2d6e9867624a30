"""What the coordinator knows: nodes, sets, transfers, pulls and tags.

Agents can report all of it again, so none of it is stored. Only the Executor's thread may touch it.
"""
