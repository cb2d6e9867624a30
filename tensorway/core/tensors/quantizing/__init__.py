"""How a source of floating-point tensors is read as if it held codes and scales.

The coordinator and the workers work out the same things from the same layouts, with this code, so
that only a recipe and a few scales pass between them.
"""
