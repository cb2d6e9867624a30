"""Pass 1: cuts destination shards against source shards, and groups the pieces that result.

`replicas.match` is the entry point. The pass reads only the layouts, and knows nothing of links.
It imports no other pass.
"""
