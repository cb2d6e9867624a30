"""Turns cluster files and job files from YAML into checked values.

An error in a value names its file and line. This package may import `checkpoints`.
"""
