"""Measures loading: what a store serves to eight nodes, and the time and memory of a reshard.

Four torch processes save a real model as a distributed checkpoint, by rows. Two ranks then load it
by columns, from the page cache, with Tensorway and with `torch.distributed.checkpoint.load`. Both
start from running processes, read the metadata, and fill memory that has not been touched.
"""
