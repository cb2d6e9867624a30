"""The weight-transfer engine that vLLM runs in each of its workers.

vLLM's own calls update it with `update_weights`. `Updater` drives it in smaller steps, through a
method that this module adds to vLLM's workers.
"""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorway.adapters.releases import importing
from tensorway.adapters.vllm.protocol import WORKER_METHOD
from tensorway.client import Client, connect
from tensorway.client.rpc.calls import DEFAULT_TIMEOUT
from tensorway.core.errors import InputError, TensorwayError

with importing("vllm"):
    from vllm.distributed.weight_transfer import base
    from vllm.model_executor.model_loader.reload import check_plannable, finish_reload, start_reload
    from vllm.v1.worker.worker_base import WorkerBase

from tensorway.adapters.vllm.model_receiver import ModelReceiver

_log = logging.getLogger(__name__)


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    name: str  # the name of this engine's set
    source: str
    socket: str | None = None
    timeout: float = DEFAULT_TIMEOUT


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: int | None = None
    min_version: int | None = None
    verify: bool = False
    copied: bool = False  # whether `Updater` has already copied the version into the engine's set


class TensorwayEngine(base.WeightTransferEngine[InitInfo, UpdateInfo]):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    info: InitInfo | None = None
    _client: Client | None = None
    _receiver: ModelReceiver | None = None

    @property
    def has_plan(self) -> bool:
        return self._receiver is not None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self.shutdown()
        check_plannable(self.model)
        self._client, self.info = self._connect(init_info), init_info

    def start_weight_update(self) -> None:
        self._initialised()
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        # The base class's version also waits for the accelerator, which fails on a machine without
        # one.
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: UpdateInfo) -> None:
        version, verify = update_info.version, update_info.verify
        with self.receiver() as receiver:
            if update_info.copied:
                if (found := receiver.accept(verify=verify)) != version:
                    raise TensorwayError(f"{receiver.name} got version {found}, not {version}")
            else:
                receiver.receive(version, min_version=update_info.min_version, verify=verify)
            # Mapping again costs more than the copy, so only an engine that can sleep pays for it.
            if self.model_config.enable_sleep_mode:
                receiver.suspend()

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        self._disconnect()
        self.info = None

    @contextlib.contextmanager
    def receiver(self) -> Iterator[ModelReceiver]:
        """Give this rank's receiver. Unless it `has_plan`, a weight update must have started.

        After a failure the next update connects and plans anew, since the agent or the trainer may
        have been replaced.
        """
        info = self._initialised()
        try:
            self._client = self._client or self._connect(info)
            self._receiver = self._receiver or ModelReceiver(
                self._client,
                info.name,
                info.source,
                self.model,
                self.vllm_config,
                exempt=self.model_config.sleep_preserve_parameter_names or (),
                timeout=info.timeout,
            )
            yield self._receiver
        except BaseException:
            self._disconnect()
            raise

    def _initialised(self) -> InitInfo:
        if self.info is None:
            raise InputError("call init_weight_transfer_engine first")
        return self.info

    def _connect(self, info: InitInfo) -> Client:
        load = self.vllm_config.load_config
        at_start = load.model_loader_extra_config if load.load_format == "tensorway" else {}
        return connect(info.socket or at_start.get("socket"))

    def _disconnect(self) -> None:
        if self._client is not None:
            self._client.close()
        self._client = self._receiver = None


class _Steps:
    """The steps of `Updater`, in one worker. Each returns a mapping that JSON can carry."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._engine: TensorwayEngine = worker.weight_transfer_engine

    def connect(self, name: str, source: str, timeout: float) -> dict[str, Any]:
        engine, known = self._engine, self._engine.info
        # Calling it again would free what the engine has prefetched.
        if known is None or (known.name, known.source, known.timeout) != (name, source, timeout):
            engine.init_transfer_engine(InitInfo(name, source, known and known.socket, timeout))
        return {"has_plan": engine.has_plan, "replica": engine.parallel_config.data_parallel_index}

    def begin(self) -> dict[str, Any]:
        """In a pause: make the engine's own set ready for a copy."""
        self._start_update()
        with self._engine.receiver() as receiver:
            receiver.resume()
        return {}

    def reserve(self) -> dict[str, Any]:
        """While generating: make the engine's prefetched set ready for a copy."""
        with self._engine.receiver() as receiver:
            receiver.reserve()
        return {}

    def finish(self, **update_info: Any) -> dict[str, Any]:
        """In a pause: take the version from where it was copied to."""
        self._start_update()
        self._worker.update_weights(update_info)
        self._worker.finish_weight_update()
        return {}

    def _start_update(self) -> None:
        # One is already open after `begin`, or if a trainer died in the middle of its update.
        if not self._worker._weight_update_active:
            self._worker.start_weight_update()


def _run_step(worker: Any, step: str, **arguments: Any) -> dict[str, Any]:
    """Return a failure as a value.

    If a worker raises, vLLM leaves the later workers' replies unread, and takes them for their
    replies to the next call. But it passes on only the first data-parallel replica's values, so the
    other replicas have to raise.
    """
    try:
        return dict(getattr(_Steps(worker), step)(**arguments))
    except Exception as error:
        if worker.parallel_config.data_parallel_index:
            raise
        _log.exception("Tensorway's step %r failed", step)
        return {"error": str(error) or repr(error), "is_input": isinstance(error, InputError)}


# vLLM's way to add a method, `worker_extension_cls`, takes one class, which RL frameworks use.
setattr(WorkerBase, WORKER_METHOD, _run_step)
