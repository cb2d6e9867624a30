"""This release's number, and the features that let daemons of different releases work together.

An agent states its release and its features when it onboards. To add something to the wire that
older agents cannot handle, name it here and add it to `FEATURES`. The coordinator then either uses
it only where `common_features` has it, or refuses the copy with `require_feature`.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tensorway.core.errors import InputError

# The package's version: pyproject.toml reads it from here.
RELEASE = "0.2.0"

# The agent reads a plan's tables in the columns that release 0.1.0 defined. Tables with other
# columns need a feature of their own.
PLAN_TABLES = "plan-tables-1"

# The agent keeps each tensor's marks when it commits a copy of only some tensors.
TENSOR_MARKS = "tensor-marks"

# The agent answers a Commit for each destination by itself, and says in its heartbeats that it is
# still waiting for a client.
COMMIT_EACH = "commit-each"

# The agent passes its clients' `withdraw` and `summarize` requests on.
WITHDRAW = "withdraw"
SUMMARIZE = "summarize"

# The agent takes descriptors of VMM memory from its clients, and its workers map them.
VMM_HANDLES = "vmm-handles"

# Its workers accept a proof of the token that names their node and port.
BOUND_PROOF = "bound-proof"

# It knows the cluster file's `inbound` and `encrypt`, and obeys a plan's `HopOptions`.
HOP_OPTIONS = "hop-options"

# The agent knows quantised tensors, and its workers can quantise a source.
QUANTIZE = "quantize"

# The agent's workers send and receive coded frames, and so can compress.
CODED_FRAMES = "coded-frames"
# The agent keeps its clients' histories, and checks bases. Its workers make and apply deltas.
DELTAS = "deltas"

# The agent holds standing grants, and keeps the tags of their caches.
GRANTS = "grants"

# Page copies may have several parts, a span or a list of layers.
PAGE_PARTS = "page-parts"

FEATURES = frozenset(
    {
        BOUND_PROOF,
        HOP_OPTIONS,
        PLAN_TABLES,
        TENSOR_MARKS,
        COMMIT_EACH,
        WITHDRAW,
        GRANTS,
        PAGE_PARTS,
        SUMMARIZE,
        VMM_HANDLES,
        QUANTIZE,
        CODED_FRAMES,
        DELTAS,
    }
)


class Release(NamedTuple):
    number: str
    features: frozenset[str]


# Its daemons state neither a release nor features.
FIRST_RELEASE = Release("0.1.0", frozenset())


def common_features(nodes: Mapping[str, Release]) -> frozenset[str]:
    """The features that this release and all of these nodes have."""
    return FEATURES.intersection(*(release.features for release in nodes.values()))


def require_feature(nodes: Mapping[str, Release], feature: str, needed_by: str) -> None:
    """Raises an error that names the first node without the feature, and that node's release."""
    for name, release in nodes.items():
        if feature not in release.features:
            raise InputError(
                f"node {name} runs release {release.number}, which lacks the feature "
                f"{feature!r} that {needed_by} needs"
            )
