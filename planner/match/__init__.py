"""Pass 1: cuts destination shards against source shards, and groups the pieces that result.

It reads the layouts, and knows nothing of links. It imports no other pass.
"""
