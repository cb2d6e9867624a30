"""Limits on the size of one plan, beside those of `tensorway.core.limits`."""

# Ranks of all the sets of one copy.
MAX_PLAN_RANKS = 65_536
# Boxes that travel, counted once for tensors that are held alike and once for equal replicas.
MAX_PIECES = 1_000_000
# Places where a flow is read, written or relayed.
MAX_STAGES = 8_000_000
# One-way connections between devices.
MAX_CHANNELS = 1_000_000
# Written to destinations. Positions in a flow are int64.
MAX_COPY_BYTES = 1 << 60
