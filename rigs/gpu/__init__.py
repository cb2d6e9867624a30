"""Runs GPU code in child processes, on this machine's GPUs or else on `rigs.doubles`."""
