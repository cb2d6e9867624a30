"""The gRPC service. It runs on the server's event loop, not on the Executor's thread.

It may put tasks on the Executor's queue, and must not touch the registries or the Planner.
"""
