"""The copy kernel, which packs, unpacks, casts and copies a table of strided pieces in one call.

The Python modules build its tables, and the C files are the extension `_native`. The GPU's kernel
includes `pieces.h` too. Both backends and the TCP transport call it, and it imports none of them.
"""
