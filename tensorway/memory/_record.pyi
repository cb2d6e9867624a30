"""The C extension that records a write. record.c documents it, and no address is checked."""

def record_changes(spans: int, count: int, entries: int, page_counts: int, /) -> int: ...
def use_vectors(wanted: bool, /) -> bool:
    """Chooses between AVX2 and plain C, and returns whether AVX2 is now in use."""
