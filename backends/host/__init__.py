"""The backend of host devices: shared memory inside a node, TCP between nodes."""
