"""The NCCL settings that every worker must have, and the cap on a GPU's communicators.

The agent and `tensorway doctor` import it too, so it loads neither CUDA nor NCCL.
"""

import os

from tensorway.core.cluster.topology import DEFAULT_MAX_COMMUNICATORS
from tensorway.core.errors import InputError

MAX_COMMUNICATORS_VARIABLE = "TENSORWAY_MAX_COMMUNICATORS"

# Each end of a communicator reads these for itself, and NCCL never compares them. Ends that differ
# cut a message differently, and then hang or deliver wrong bytes. An empty value selects NCCL's
# default, and unlike a missing one it is not filled in from nccl.conf.
_NCCL_DEFAULTS = (
    "NCCL_BUFFSIZE",
    "NCCL_LL_BUFFSIZE",
    "NCCL_LL128_BUFFSIZE",
    "NCCL_CHUNK_SIZE",
    "NCCL_P2P_NET_CHUNKSIZE",
    "NCCL_P2P_PCI_CHUNKSIZE",
    "NCCL_P2P_NVL_CHUNKSIZE",
    "NCCL_P2P_LL_THRESHOLD",
    "NCCL_ALLOC_P2P_NET_LL_BUFFERS",
    "NCCL_NET_SHARED_BUFFERS",
    "NCCL_NET_SHARED_COMMS",
    "NCCL_MIN_CTAS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_NRINGS",
    "NCCL_MAX_NRINGS",
    "NCCL_MAX_P2P_NCHANNELS",
    "NCCL_P2P_MAX_PEERS",
    "NCCL_P2P_EPOCH_ENABLE",
    "NCCL_WORK_ARGS_BYTES",
    "NCCL_RUNTIME_CONNECT",
    "NCCL_IB_QPS_PER_CONNECTION",
    "NCCL_IB_SPLIT_DATA_ON_QPS",
    "NCCL_IB_RECEIVER_SIDE_MATCHING_SCHEME",
    "NCCL_IB_OOO_RQ",  # this and the next choose that scheme too
    "NCCL_IB_RESILIENCY_PORT_FAILOVER",
    "NCCL_SOCKET_INLINE",
    "NCCL_SOCKET_MIN_TASKSIZE",
    "NCCL_OOB_NET_ENABLE",
)
FORCED_SETTINGS = {
    **dict.fromkeys(_NCCL_DEFAULTS, ""),
    # These must match too. Channels cost GPU memory, and a pair runs no collectives.
    "NCCL_MAX_CTAS": "16",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_COLLNET_ENABLE": "0",
    # Otherwise each end would work the number out from its own NICs. NCCL 2.30 gives four channels
    # to a NIC of 400 Gbit/s.
    "NCCL_NCHANNELS_PER_NET_PEER": "4",
    "NCCL_MIN_P2P_NCHANNELS": "4",
    # CuPy has no argument that makes a communicator non-blocking, so the variable does it.
    "NCCL_COMM_BLOCKING": "0",
    # Kernels of different communicators then start in the order in which they were posted.
    "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
}


def max_communicators() -> int:
    text = os.environ.get(MAX_COMMUNICATORS_VARIABLE, "").strip() or str(DEFAULT_MAX_COMMUNICATORS)
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise InputError(
            f"{MAX_COMMUNICATORS_VARIABLE} must be a whole number below a billion, not {text!r}"
        )
    return int(text)


def version_text(code: int) -> str:
    """Turns NCCL's 22809 into "2.28.9"."""
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"
