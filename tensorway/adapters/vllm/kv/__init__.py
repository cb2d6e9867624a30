"""`TensorwayConnector`, which copies KV-cache pages from a prefill engine to a decode engine.

Prefill keeps a finished request's pages under a lease, and names them in its HTTP response. Each of
decode's workers then copies its own heads, with no help from prefill's engine. Only `connector`
imports vLLM. All of it uses only Tensorway's public API.
"""
