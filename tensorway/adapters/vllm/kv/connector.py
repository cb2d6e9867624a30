"""The class that vLLM makes in its scheduler and in each worker. It only passes calls on."""

import dataclasses
import secrets
from typing import Any

import torch

from tensorway.adapters.releases import importing
from tensorway.adapters.vllm.kv.scheduler import KVScheduler, Step
from tensorway.adapters.vllm.kv.worker import KVWorker, layer_shard
from tensorway.adapters.vllm.protocol import place_in_replica, replica_name
from tensorway.client import connect
from tensorway.core.errors import InputError, listed

with importing("vllm"):
    from vllm.config.kv_transfer import KVCacheAccess
    from vllm.distributed import get_tensor_model_parallel_rank, get_world_group
    from vllm.distributed.kv_transfer.kv_connector.v1.base import (
        KVConnectorBase_V1,
        KVConnectorHandshakeMetadata,
        KVConnectorMetadata,
        KVConnectorTransferResults,
    )
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.request import RequestStatus

_COMPLETED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED


@dataclasses.dataclass
class Options:
    """The keys of `kv_connector_extra_config`."""

    socket: str | None = None
    kv_lease_duration: float = 30.0
    timeout: float = 60.0


@dataclasses.dataclass
class CacheName(KVConnectorHandshakeMetadata):
    name: str


@dataclasses.dataclass
class StepMetadata(KVConnectorMetadata):
    step: Step


class TensorwayConnector(KVConnectorBase_V1):
    # One of these exists, once vLLM has made its cache.
    _scheduler: KVScheduler
    _worker: KVWorker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = _options(vllm_config.kv_transfer_config.kv_connector_extra_config)
        _check_supported(vllm_config, kv_cache_config.kv_cache_groups)
        self._client = connect(self._options.socket)
        self._cache = ""
        self._freed: set[str] = set()

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """The cache is mapped once, so vLLM must not grow or shrink it."""
        return KVCacheAccess.LEGACY_IPC

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()
        self._client.close()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, CacheName]) -> None:
        if not self._cache:  # vLLM may call this again
            self._cache = next(iter(metadata.values())).name
            page_size = self._kv_cache_config.kv_cache_groups[0].block_size
            seconds = self._options.kv_lease_duration
            self._scheduler = KVScheduler(self._client, self._cache, page_size, seconds)

    def on_new_request(self, request: Any) -> None:
        if (request.kv_transfer_params or {}).get("do_remote_prefill"):
            self._scheduler.add(request.request_id, request.kv_transfer_params)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        count = self._scheduler.tokens_to_load(
            request.request_id, request.num_prompt_tokens, num_computed_tokens
        )
        return count, count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if (params := request.kv_transfer_params or {}).get("do_remote_prefill"):
            (pages,) = blocks.get_block_ids()
            self._scheduler.allocated(request.request_id, pages, num_external_tokens)
            params["do_remote_prefill"] = False

    def build_connector_meta(self, scheduler_output: Any) -> StepMetadata:
        return StepMetadata(self._scheduler.step())

    def update_connector_output(self, connector_output: Any) -> None:
        for request in connector_output.finished_recving or ():
            self._scheduler.end(request)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Any]:
        self._scheduler.dropped(name := request.request_id)
        is_for_decode = (request.kv_transfer_params or {}).get("do_remote_decode")
        if not (is_for_decode and request.status in _COMPLETED):
            return False, None
        tokens = min(request.num_computed_tokens, request.num_prompt_tokens)
        if (prefilled := self._scheduler.keep(name, block_ids, tokens)) is None:
            return False, None
        ranks = self._vllm_config.parallel_config.tensor_parallel_size
        return True, prefilled.to_params(self._kv_transfer_config.engine_id, name, ranks)

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        model, parallel = self._vllm_config.model_config, self._vllm_config.parallel_config
        # The name is new at each start, so that old page numbers can never read a new cache.
        name = get_world_group().broadcast_object(f"vllm-kv-{secrets.token_hex(4)}")
        self._cache = replica_name(name, parallel.data_parallel_index)
        heads = 1 if model.use_mla else model.get_total_num_kv_heads()
        place = heads, get_tensor_model_parallel_rank(), parallel.tensor_parallel_size
        shards = {
            layer: layer_shard(cache, self._kv_cache_config.num_blocks, *place)
            for layer, cache in kv_caches.items()
        }
        self._device = next(iter(kv_caches.values())).device
        rank, world_size = place_in_replica(parallel)
        self._worker = KVWorker(
            self._client,
            self._cache,
            shards,
            rank=rank,
            world_size=world_size,
            timeout=self._options.timeout,
        )

    def get_handshake_metadata(self) -> CacheName:
        return CacheName(self._cache)

    def unregister_kv_caches(self) -> None:
        self._worker.suspend()

    def restore_kv_caches(self) -> None:
        self._worker.resume()

    def start_load_kv(self, forward_context: Any, **_: Any) -> None:
        step = self._get_connector_metadata().step
        self._freed.update(step.freed)
        if step.loads:
            event = (
                torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
            )
            for request, load in step.loads.items():
                self._worker.start(request, load, event.synchronize if event else lambda: None)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        freed, self._freed = self._freed, set()
        return KVConnectorTransferResults(freed, *self._worker.take_ended())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its pages have been loaded."""

    def save_kv_layer(self, *_: Any, **__: Any) -> None:
        """Decode reads the pages from where they are."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""


def _options(given: dict[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := sorted(set(given) - set(known)):
        raise InputError(f"TensorwayConnector takes only {listed(known)}, not {listed(unknown)}")
    options = Options(**given)
    for seconds in (options.kv_lease_duration, options.timeout):
        if not isinstance(seconds, int | float) or not seconds > 0:
            raise InputError(f"TensorwayConnector needs seconds above zero, not {seconds!r}")
    return options


def _check_supported(config: Any, groups: list[Any]) -> None:
    parallel = config.parallel_config
    # A sleep discards the cache, while the leases would still vouch for its pages.
    if config.model_config.enable_sleep_mode:
        raise InputError("TensorwayConnector cannot be used with enable_sleep_mode")
    if len(groups) != 1 or groups[0].manager_cls is not FullAttentionManager:
        raise InputError("TensorwayConnector needs a cache that keeps every token of every layer")
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise InputError("TensorwayConnector cannot be used with context parallelism")
    if parallel.distributed_executor_backend == "external_launcher":
        raise InputError("TensorwayConnector cannot be used with external_launcher")
