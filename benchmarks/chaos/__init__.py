"""`make chaos`: a long run of the faults in `rigs.chaos`, whose short run is a test."""
