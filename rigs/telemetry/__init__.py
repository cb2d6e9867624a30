"""A real cluster with every instrument on, and clients for its daemons' ports."""
