"""One module for each subcommand, with `add_arguments(parser)` and `run(args)`.

`run` returns the exit status or raises TensorwayError. `dispatch` imports only the chosen module,
so that daemons start quickly.
"""
