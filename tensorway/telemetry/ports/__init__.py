"""A daemon's HTTP port and trace port.

They read what the rest of `telemetry` has recorded, on threads of their own.
"""
