"""Codecs, which shrink a chunk on its way: to its changes, or by compression.

A coded run has the same steps as a plain one. Only its channel ends are wrapped (`channels`), so
both backends and every transport share this code. It asks only that an end can move some bytes.
"""
