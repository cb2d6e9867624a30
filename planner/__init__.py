"""Shards, topology and register sets in; one program per device out."""
