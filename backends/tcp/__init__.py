"""Data connections between workers, for every backend."""
