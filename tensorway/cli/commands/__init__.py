"""One module for each subcommand, with `add_arguments(parser)` and `run(args)`.

Only the chosen one is imported, so that daemons start quickly.
"""
