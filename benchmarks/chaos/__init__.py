"""`make chaos`: a long run of the faults in `rigs.chaos`. The test suite has a short run."""
