"""The copy kernel: packs, unpacks, casts and copies a table of strided pieces in one call.

Both backends call it, and it imports neither. The GPU compiles `pieces.h` too.
"""
