"""Wait counters, traces, samples and the connection log."""
