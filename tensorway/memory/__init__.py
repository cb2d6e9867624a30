"""Sharing memory between processes."""
