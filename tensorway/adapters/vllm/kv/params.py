"""The `kv_transfer_params` that prefill returns, and that a router passes on to decode.

They have the keys of vLLM's `NixlConnector`, which routers read and set, and two of our own.
"""

from dataclasses import dataclass
from typing import Any, Self

from tensorway.adapters.vllm.kv.leases import SLOTS, Lease
from tensorway.core.errors import InputError
from tensorway.core.limits import check_name


@dataclass(frozen=True)
class Prefilled:
    """The pages of the set `cache` that hold a prompt's first `tokens`."""

    cache: str
    pages: list[int]
    tokens: int
    lease: Lease
    lease_seconds: float

    def to_params(self, engine: str, request: str, tensor_parallel_size: int) -> dict[str, Any]:
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": engine,
            "remote_request_id": request,
            "remote_block_ids": [self.pages],
            "remote_num_tokens": self.tokens,
            "remote_host": None,
            "remote_port": None,
            "tp_size": tensor_parallel_size,
            "tensorway_cache": self.cache,
            "tensorway_lease": [self.lease.slot, self.lease.token, self.lease_seconds],
        }

    @classmethod
    def from_params(cls, params: dict[str, Any]) -> Self:
        """They come from an HTTP client, so anything may be in them."""
        try:
            cache, tokens = params["tensorway_cache"], params["remote_num_tokens"]
            (pages,), (slot, token, seconds) = params["remote_block_ids"], params["tensorway_lease"]
            numbers = [*pages, tokens, slot, token]
            is_valid = all(type(each) is int and 0 <= each < 2**63 for each in numbers)
            is_valid = is_valid and slot < SLOTS and token > 0 and seconds > 0
        except (KeyError, TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise InputError("its kv_transfer_params are not from a TensorwayConnector")
        check_name(cache, "a cache's name")
        return cls(cache, list(pages), tokens, Lease(lease_table(cache), slot, token), seconds)


def lease_table(cache: str) -> str:
    return f"{cache}.leases"
