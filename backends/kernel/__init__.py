"""The copy kernel: packs, unpacks, casts and copies a table of strided pieces in one call."""
