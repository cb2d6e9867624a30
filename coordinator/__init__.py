"""The gRPC Handler, the Executor, and the registry of sets and versions."""
