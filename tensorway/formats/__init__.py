"""Cluster files, job files and safetensors."""
