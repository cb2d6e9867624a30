"""Copy sharded tensors between groups of processes that shard them differently."""
