"""One node's daemon: devices, locks, workers, and the local socket for clients."""
