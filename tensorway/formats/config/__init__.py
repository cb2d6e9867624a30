"""Cluster files and job files, from YAML to checked values.

Every error names the file and the line. It may import `checkpoints`.
"""
