"""What operators watch: metrics, wait counters, traces, samples and logs.

Daemons, workers, backends and the command line all use this package. It imports only `core`, and
nothing in it changes what a transfer does.
"""
