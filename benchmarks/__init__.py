"""Speed and memory, each beside its limit or peer in the same run."""
