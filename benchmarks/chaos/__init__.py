"""`make chaos`: long runs of `rigs.model` and `rigs.chaos`. The test suite has short ones."""
