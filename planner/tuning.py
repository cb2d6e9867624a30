"""The constants that tune the passes. They affect a plan's speed, but not the bytes it writes."""

KIB = 1 << 10
MIB = 1 << 20

# A more complex plan replaces a simpler one only if it takes less than this fraction of its time.
MAX_TIME_RATIO = 0.99
# NCCL communicators cost memory and threads, so a plan between GPUs that has far more peers must be
# quicker by more: it must take less than this fraction of the time.
FEW_PEERS_TIME_RATIO = 0.97

# The chunk size of each kind of flow, when nothing else limits it.
HOST_CHUNK = 512 * KIB  # A packed chunk stays in the L2 cache.
CODED_CHUNK = 2 * MIB  # A coded frame passes through Python, which would outweigh a smaller chunk.
# A GPU's worker spends about as long handling a chunk as PCIe takes to move this many bytes.
GPU_TCP_CHUNK = 4 * MIB
# Each chunk costs a kernel launch, and NVLink moves this many bytes in about that time.
NCCL_CHUNK = 32 * MIB
COPY_CHUNK = 1 * MIB  # for flows that never leave their worker
GPU_COPY_CHUNK = 64 * MIB

# Chunks shrink until filling a flow's pipeline takes at most this fraction of the copy's time.
FILL_SHARE = 0.02
# They do not shrink below this size or duration, where handling a chunk would cost too much.
_SMALLEST_CHUNK = 64 * KIB
_SHORTEST_CHUNK_SECONDS = 200e-6

# The most lanes that one device has in each direction.
MAX_LANES = 16
# Up to this many TCP channels each get their own lane, because channels that share a lane are
# forced to move at the same pace.
MAX_UNSHARED_LANES = 32
MAX_NCCL_LANES = 4  # NCCL gets fewer lanes, because it needs larger slots.
MAX_COPY_LANES = 4
MAX_PEER_COPY_LANES = 7  # for copies from other GPUs, which may each come over a link of their own
# A plan takes this fraction of a device's registers, so that other transfers can run beside it.
REGISTER_SHARE = 1 / 3
# It takes more only where its slots would otherwise be smaller than this.
PREFERRED_SLOT = 256 * KIB
PREFERRED_GPU_SLOT = 1 * MIB
# Channels share lanes rather than get slots smaller than this.
SMALLEST_SLOT = 32 * KIB

# TCP connections are added between two nodes until each carries at most this many bytes a second.
CONNECTION_BANDWIDTH = 0.63e9
MAX_PAIR_CONNECTIONS = 4
# There are more only if so few could not fill the link, and only while the plan has fewer stages
# than this, since each stripe repeats a flow's stages.
MAX_STRIPED_STAGES = 1_000_000
# A stripe is added only if each stripe still gets this many bytes.
SMALLEST_STRIPE = 4 * MIB
# A flow goes whole into one stripe if cutting it would give parts smaller than this.
SMALLEST_PART = 1 * MIB
# The most stripes that a path may use to get its planned share of a link that other paths use too.
MAX_STRIPES = 12

# A sender must pack contiguous runs shorter than this, so `match.seams` joins such runs.
SHORT_RUN = 2 * KIB

# Paged copies are planned for a request of this size.
TYPICAL_PAGED_REQUEST = 32 * MIB


def smallest_chunk(bandwidth: float) -> float:
    return max(_SMALLEST_CHUNK, bandwidth * _SHORTEST_CHUNK_SECONDS)
