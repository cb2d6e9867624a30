"""What operators watch: metrics, wait counters, traces, samples and logs.

Every package above may record here. It may import only `core`, and never changes a transfer.
"""
