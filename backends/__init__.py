"""Run a program on a device."""
