"""The planner's tunable constants."""

KIB = 1 << 10
MIB = 1 << 20

# A routing must take at most this share of a simpler one's time to replace it.
WORTHWHILE = 0.99

# The chunk that each kind of flow takes when nothing limits it.
HOST_CHUNK = 512 * KIB  # a packed chunk stays in L2
GPU_TCP_CHUNK = 4 * MIB  # each costs a GPU's worker about the time that PCIe takes to move it
NCCL_CHUNK = 32 * MIB  # each costs a launch, and NVLink moves this in about that time
COPY_CHUNK = 1 * MIB  # flows that never leave their worker
GPU_COPY_CHUNK = 64 * MIB

# Filling a flow's pipeline may take this share of its time...
FILL_SHARE = 0.02
# ...unless chunks would then be too small or too brief to be worth their handling.
_SMALLEST_CHUNK = 64 * KIB
_BRIEFEST_CHUNK_SECONDS = 200e-6

# In each direction, on one device.
MAX_LANES = 16
MAX_OWN_LANES = 32  # up to this many TCP connections share no lane, which would tie their speeds
MAX_NCCL_LANES = 4  # fewer, since they want larger slots
MAX_COPY_LANES = 4
# A plan takes this share of roomy registers, so that other transfers run beside it,
REGISTER_SHARE = 1 / 3
# and more only to keep its slots this large.
ROOMY_SLOT = 256 * KIB
ROOMY_GPU_SLOT = 1 * MIB
# Lanes are merged rather than given slots smaller than this.
CRAMPED_SLOT = 32 * KIB

# TCP connections are added between two nodes until each has at most this to carry,
STREAM_BANDWIDTH = 0.63e9
MAX_STREAMS = 4
# as long as each gets this many bytes.
SMALLEST_STRIPE = 4 * MIB
# A flow that would be cut into smaller parts than this goes whole into one stripe.
SMALLEST_PART = 1 * MIB
# A path takes up to this many connections to win its planned share of a link from the others.
MAX_WEIGHT = 12

# Runs shorter than this are packed by their sender, so those of neighbouring ranks are joined.
SHORT_RUN = 2 * KIB

# Paged copies are planned for a request of this size.
TYPICAL_PAGED_REQUEST = 32 * MIB


def smallest_chunk(bandwidth: float) -> float:
    return max(_SMALLEST_CHUNK, bandwidth * _BRIEFEST_CHUNK_SECONDS)
