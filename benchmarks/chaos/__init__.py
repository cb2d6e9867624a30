"""Real processes in network namespaces, under a seeded schedule of faults."""
