"""Standing grants, with which two agents copy pages between them without the coordinator.

`granter` is the Executor's way in. It may import `schedule`, `planning`, `resolve` and `registry`.
"""
