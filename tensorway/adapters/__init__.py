"""Glue for torch and vLLM."""
