"""The model-based test: random operations on real daemons, checked against a model in NumPy.

A seed gives one sequence of operations for each strand. The `weights` strand covers versioned sets
and is judged by `contents` and `oracle`. The `pages` strand covers caches without versions. The
model never asks the daemons what they hold. Where timing decides, it allows every correct outcome.

To add a feature of weight sync:

1. If it is an option of `attach`, add a field to `contents.Spec`, draw it in `sequences._spec`, and
   pass it in `ranks.Ranks`. If it is an option of `pull` or `copy`, draw it in `sequences`. If it
   is a new call, add a method to `weights.Weights` and its name to `sequences.SHARES`.
2. If it changes which bytes arrive, say how in `contents.deliver`. If it changes when a transfer
   may wait or fail, say so in `oracle.Model`.
3. Count its successes in `counts`, and require that count in `tests/faults/test_model.py`.

A feature with objects of its own is a new `strand.Strand`, listed in `runner.STRANDS`.

The folder also runs under release 0.1.0, so it imports only Tensorway's documented names.
"""
