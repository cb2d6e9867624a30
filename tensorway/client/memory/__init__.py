"""Turns the user's arrays into shards, and makes their memory reachable by a worker.

`collect` reads the arrays, `changes` notices when they are replaced, `mapped` shares or stages
them, and `attachment` keeps the agent informed. The package may import `rpc`, and imports `pytorch`
only once the user has imported torch.
"""
