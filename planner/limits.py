"""Limits on the size of one plan, in addition to those of `tensorway.core.limits`.

The passes check them, and refuse a larger copy with the name of the limit.
"""

# The ranks of all the sets in one copy.
MAX_PLAN_RANKS = 65_536
# The pieces of a plan. Tensors of one class count once, and so do equal replicas.
MAX_PIECES = 2_000_000
# The stages of all flows.
MAX_STAGES = 8_000_000
# The channels between all devices.
MAX_CHANNELS = 2_000_000
# The bytes written to destinations. Positions in a flow must fit an int64.
MAX_COPY_BYTES = 1 << 60
