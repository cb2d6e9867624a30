"""Everything that the client knows about torch: tensors, DTensors, modules and storages.

It is imported only once the user has imported torch, and never talks to the agent.
"""
