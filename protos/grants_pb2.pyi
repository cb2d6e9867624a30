from tensorway.protos import requests_pb2 as _requests_pb2
from tensorway.protos import runs_pb2 as _runs_pb2
from tensorway.protos import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GrantCommand(_message.Message):
    __slots__ = ("grant", "revoke", "recall_share", "loan")
    GRANT_FIELD_NUMBER: _ClassVar[int]
    REVOKE_FIELD_NUMBER: _ClassVar[int]
    RECALL_SHARE_FIELD_NUMBER: _ClassVar[int]
    LOAN_FIELD_NUMBER: _ClassVar[int]
    grant: Grant
    revoke: int
    recall_share: bool
    loan: Loan
    def __init__(self, grant: _Optional[_Union[Grant, _Mapping]] = ..., revoke: _Optional[int] = ..., recall_share: bool = ..., loan: _Optional[_Union[Loan, _Mapping]] = ...) -> None: ...

class GrantReport(_message.Message):
    __slots__ = ("usage", "traffic", "ended", "share_returned", "loan", "tag_is_busy")
    class Usage(_message.Message):
        __slots__ = ("grant", "done", "failed", "bytes", "pending")
        GRANT_FIELD_NUMBER: _ClassVar[int]
        DONE_FIELD_NUMBER: _ClassVar[int]
        FAILED_FIELD_NUMBER: _ClassVar[int]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        PENDING_FIELD_NUMBER: _ClassVar[int]
        grant: int
        done: int
        failed: int
        bytes: int
        pending: int
        def __init__(self, grant: _Optional[int] = ..., done: _Optional[int] = ..., failed: _Optional[int] = ..., bytes: _Optional[int] = ..., pending: _Optional[int] = ...) -> None: ...
    USAGE_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    SHARE_RETURNED_FIELD_NUMBER: _ClassVar[int]
    LOAN_FIELD_NUMBER: _ClassVar[int]
    TAG_IS_BUSY_FIELD_NUMBER: _ClassVar[int]
    usage: _containers.RepeatedCompositeFieldContainer[GrantReport.Usage]
    traffic: _containers.RepeatedCompositeFieldContainer[_values_pb2.Traffic]
    ended: _containers.RepeatedScalarFieldContainer[int]
    share_returned: bool
    loan: int
    tag_is_busy: bool
    def __init__(self, usage: _Optional[_Iterable[_Union[GrantReport.Usage, _Mapping]]] = ..., traffic: _Optional[_Iterable[_Union[_values_pb2.Traffic, _Mapping]]] = ..., ended: _Optional[_Iterable[int]] = ..., share_returned: bool = ..., loan: _Optional[int] = ..., tag_is_busy: bool = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("id", "form", "source", "destination", "parts", "plans", "layers", "read_ranks", "peer", "warnings", "share")
    class Cache(_message.Message):
        __slots__ = ("set", "node", "attachments")
        SET_FIELD_NUMBER: _ClassVar[int]
        NODE_FIELD_NUMBER: _ClassVar[int]
        ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
        set: str
        node: str
        attachments: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, set: _Optional[str] = ..., node: _Optional[str] = ..., attachments: _Optional[_Iterable[int]] = ...) -> None: ...
    class Part(_message.Message):
        __slots__ = ("dims", "source_sizes", "destination_sizes", "unit", "page_bytes")
        DIMS_FIELD_NUMBER: _ClassVar[int]
        SOURCE_SIZES_FIELD_NUMBER: _ClassVar[int]
        DESTINATION_SIZES_FIELD_NUMBER: _ClassVar[int]
        UNIT_FIELD_NUMBER: _ClassVar[int]
        PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
        dims: _containers.RepeatedScalarFieldContainer[str]
        source_sizes: _containers.RepeatedScalarFieldContainer[int]
        destination_sizes: _containers.RepeatedScalarFieldContainer[int]
        unit: int
        page_bytes: int
        def __init__(self, dims: _Optional[_Iterable[str]] = ..., source_sizes: _Optional[_Iterable[int]] = ..., destination_sizes: _Optional[_Iterable[int]] = ..., unit: _Optional[int] = ..., page_bytes: _Optional[int] = ...) -> None: ...
    class Plan(_message.Message):
        __slots__ = ("part", "first_layer", "stop_layer", "run", "payload", "slot_sizes", "page_bytes", "on_host")
        class SlotSizesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: Grant.Sizes
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Grant.Sizes, _Mapping]] = ...) -> None: ...
        PART_FIELD_NUMBER: _ClassVar[int]
        FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
        STOP_LAYER_FIELD_NUMBER: _ClassVar[int]
        RUN_FIELD_NUMBER: _ClassVar[int]
        PAYLOAD_FIELD_NUMBER: _ClassVar[int]
        SLOT_SIZES_FIELD_NUMBER: _ClassVar[int]
        PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
        ON_HOST_FIELD_NUMBER: _ClassVar[int]
        part: int
        first_layer: int
        stop_layer: int
        run: _runs_pb2.Run
        payload: bytes
        slot_sizes: _containers.MessageMap[str, Grant.Sizes]
        page_bytes: int
        on_host: bool
        def __init__(self, part: _Optional[int] = ..., first_layer: _Optional[int] = ..., stop_layer: _Optional[int] = ..., run: _Optional[_Union[_runs_pb2.Run, _Mapping]] = ..., payload: _Optional[bytes] = ..., slot_sizes: _Optional[_Mapping[str, Grant.Sizes]] = ..., page_bytes: _Optional[int] = ..., on_host: bool = ...) -> None: ...
    class Sizes(_message.Message):
        __slots__ = ("sizes",)
        SIZES_FIELD_NUMBER: _ClassVar[int]
        sizes: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, sizes: _Optional[_Iterable[int]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    PLANS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    READ_RANKS_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    id: int
    form: bytes
    source: Grant.Cache
    destination: Grant.Cache
    parts: _containers.RepeatedCompositeFieldContainer[Grant.Part]
    plans: _containers.RepeatedCompositeFieldContainer[Grant.Plan]
    layers: int
    read_ranks: _containers.RepeatedScalarFieldContainer[int]
    peer: _runs_pb2.Run.Endpoint
    warnings: _containers.RepeatedScalarFieldContainer[str]
    share: _containers.RepeatedCompositeFieldContainer[Pool]
    def __init__(self, id: _Optional[int] = ..., form: _Optional[bytes] = ..., source: _Optional[_Union[Grant.Cache, _Mapping]] = ..., destination: _Optional[_Union[Grant.Cache, _Mapping]] = ..., parts: _Optional[_Iterable[_Union[Grant.Part, _Mapping]]] = ..., plans: _Optional[_Iterable[_Union[Grant.Plan, _Mapping]]] = ..., layers: _Optional[int] = ..., read_ranks: _Optional[_Iterable[int]] = ..., peer: _Optional[_Union[_runs_pb2.Run.Endpoint, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., share: _Optional[_Iterable[_Union[Pool, _Mapping]]] = ...) -> None: ...

class Pool(_message.Message):
    __slots__ = ("device", "sends", "ranges")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    SENDS_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    device: str
    sends: bool
    ranges: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, device: _Optional[str] = ..., sends: bool = ..., ranges: _Optional[_Iterable[int]] = ...) -> None: ...

class Loan(_message.Message):
    __slots__ = ("id", "set", "keep", "borrow", "give_back", "heard")
    class Item(_message.Message):
        __slots__ = ("tag", "arrival")
        TAG_FIELD_NUMBER: _ClassVar[int]
        ARRIVAL_FIELD_NUMBER: _ClassVar[int]
        tag: str
        arrival: bool
        def __init__(self, tag: _Optional[str] = ..., arrival: bool = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    SET_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    BORROW_FIELD_NUMBER: _ClassVar[int]
    GIVE_BACK_FIELD_NUMBER: _ClassVar[int]
    HEARD_FIELD_NUMBER: _ClassVar[int]
    id: int
    set: str
    keep: _containers.RepeatedScalarFieldContainer[int]
    borrow: _containers.RepeatedCompositeFieldContainer[Loan.Item]
    give_back: _containers.RepeatedCompositeFieldContainer[Loan.Item]
    heard: int
    def __init__(self, id: _Optional[int] = ..., set: _Optional[str] = ..., keep: _Optional[_Iterable[int]] = ..., borrow: _Optional[_Iterable[_Union[Loan.Item, _Mapping]]] = ..., give_back: _Optional[_Iterable[_Union[Loan.Item, _Mapping]]] = ..., heard: _Optional[int] = ...) -> None: ...

class PeerMessage(_message.Message):
    __slots__ = ("copy", "open", "step", "stop", "inspect", "progress", "ping")
    class Ping(_message.Message):
        __slots__ = ("sent_at", "echo")
        SENT_AT_FIELD_NUMBER: _ClassVar[int]
        ECHO_FIELD_NUMBER: _ClassVar[int]
        sent_at: float
        echo: float
        def __init__(self, sent_at: _Optional[float] = ..., echo: _Optional[float] = ...) -> None: ...
    class Open(_message.Message):
        __slots__ = ("grant", "tag", "when_ready", "source_pages", "destination_pages")
        GRANT_FIELD_NUMBER: _ClassVar[int]
        TAG_FIELD_NUMBER: _ClassVar[int]
        WHEN_READY_FIELD_NUMBER: _ClassVar[int]
        SOURCE_PAGES_FIELD_NUMBER: _ClassVar[int]
        DESTINATION_PAGES_FIELD_NUMBER: _ClassVar[int]
        grant: int
        tag: str
        when_ready: bool
        source_pages: _containers.RepeatedScalarFieldContainer[bytes]
        destination_pages: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, grant: _Optional[int] = ..., tag: _Optional[str] = ..., when_ready: bool = ..., source_pages: _Optional[_Iterable[bytes]] = ..., destination_pages: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class Step(_message.Message):
        __slots__ = ("plan", "attempt", "payload")
        PLAN_FIELD_NUMBER: _ClassVar[int]
        ATTEMPT_FIELD_NUMBER: _ClassVar[int]
        PAYLOAD_FIELD_NUMBER: _ClassVar[int]
        plan: int
        attempt: int
        payload: bytes
        def __init__(self, plan: _Optional[int] = ..., attempt: _Optional[int] = ..., payload: _Optional[bytes] = ...) -> None: ...
    class Stop(_message.Message):
        __slots__ = ("done", "error", "declined", "was_ready", "is_answer")
        DONE_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        DECLINED_FIELD_NUMBER: _ClassVar[int]
        WAS_READY_FIELD_NUMBER: _ClassVar[int]
        IS_ANSWER_FIELD_NUMBER: _ClassVar[int]
        done: bool
        error: _values_pb2.Error
        declined: bool
        was_ready: bool
        is_answer: bool
        def __init__(self, done: bool = ..., error: _Optional[_Union[_values_pb2.Error, _Mapping]] = ..., declined: bool = ..., was_ready: bool = ..., is_answer: bool = ...) -> None: ...
    COPY_FIELD_NUMBER: _ClassVar[int]
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    INSPECT_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    copy: int
    open: PeerMessage.Open
    step: PeerMessage.Step
    stop: PeerMessage.Stop
    inspect: bool
    progress: _requests_pb2.Progress
    ping: PeerMessage.Ping
    def __init__(self, copy: _Optional[int] = ..., open: _Optional[_Union[PeerMessage.Open, _Mapping]] = ..., step: _Optional[_Union[PeerMessage.Step, _Mapping]] = ..., stop: _Optional[_Union[PeerMessage.Stop, _Mapping]] = ..., inspect: bool = ..., progress: _Optional[_Union[_requests_pb2.Progress, _Mapping]] = ..., ping: _Optional[_Union[PeerMessage.Ping, _Mapping]] = ...) -> None: ...
