from tensorway.protos import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("id", "copy", "cancel", "inspect", "ready", "await_tag", "describe", "topology", "status", "node_call", "trace_ms", "withdraw", "summarize")
    ID_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    INSPECT_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    AWAIT_TAG_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    NODE_CALL_FIELD_NUMBER: _ClassVar[int]
    TRACE_MS_FIELD_NUMBER: _ClassVar[int]
    WITHDRAW_FIELD_NUMBER: _ClassVar[int]
    SUMMARIZE_FIELD_NUMBER: _ClassVar[int]
    id: int
    copy: Copy
    cancel: int
    inspect: int
    ready: Tag
    await_tag: Tag
    describe: str
    topology: bool
    status: bool
    node_call: NodeCall
    trace_ms: int
    withdraw: Tag
    summarize: Summarize
    def __init__(self, id: _Optional[int] = ..., copy: _Optional[_Union[Copy, _Mapping]] = ..., cancel: _Optional[int] = ..., inspect: _Optional[int] = ..., ready: _Optional[_Union[Tag, _Mapping]] = ..., await_tag: _Optional[_Union[Tag, _Mapping]] = ..., describe: _Optional[str] = ..., topology: bool = ..., status: bool = ..., node_call: _Optional[_Union[NodeCall, _Mapping]] = ..., trace_ms: _Optional[int] = ..., withdraw: _Optional[_Union[Tag, _Mapping]] = ..., summarize: _Optional[_Union[Summarize, _Mapping]] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("id", "error", "result", "progress", "layout", "topology", "payload", "traces", "number", "summary")
    ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    TRACES_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    id: int
    error: _values_pb2.Error
    result: CopyResult
    progress: Progress
    layout: _values_pb2.SetLayout
    topology: _values_pb2.Topology
    payload: bytes
    traces: Traces
    number: int
    summary: Summary
    def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[_values_pb2.Error, _Mapping]] = ..., result: _Optional[_Union[CopyResult, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., layout: _Optional[_Union[_values_pb2.SetLayout, _Mapping]] = ..., topology: _Optional[_Union[_values_pb2.Topology, _Mapping]] = ..., payload: _Optional[bytes] = ..., traces: _Optional[_Union[Traces, _Mapping]] = ..., number: _Optional[int] = ..., summary: _Optional[_Union[Summary, _Mapping]] = ...) -> None: ...

class Summarize(_message.Message):
    __slots__ = ("set", "known_digest", "or_replica")
    SET_FIELD_NUMBER: _ClassVar[int]
    KNOWN_DIGEST_FIELD_NUMBER: _ClassVar[int]
    OR_REPLICA_FIELD_NUMBER: _ClassVar[int]
    set: str
    known_digest: bytes
    or_replica: bool
    def __init__(self, set: _Optional[str] = ..., known_digest: _Optional[bytes] = ..., or_replica: bool = ...) -> None: ...

class Summary(_message.Message):
    __slots__ = ("world_size", "versions", "epoch", "digest", "tensors")
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    world_size: int
    versions: _containers.RepeatedScalarFieldContainer[int]
    epoch: str
    digest: bytes
    tensors: _values_pb2.RankLayout
    def __init__(self, world_size: _Optional[int] = ..., versions: _Optional[_Iterable[int]] = ..., epoch: _Optional[str] = ..., digest: _Optional[bytes] = ..., tensors: _Optional[_Union[_values_pb2.RankLayout, _Mapping]] = ...) -> None: ...

class Copy(_message.Message):
    __slots__ = ("source", "destinations", "version", "min_version", "pulling_rank", "hints", "verify", "tag", "when_ready", "always_move", "hooked", "resumed", "prefetched", "more_parts", "layers", "age")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATIONS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MIN_VERSION_FIELD_NUMBER: _ClassVar[int]
    PULLING_RANK_FIELD_NUMBER: _ClassVar[int]
    HINTS_FIELD_NUMBER: _ClassVar[int]
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    WHEN_READY_FIELD_NUMBER: _ClassVar[int]
    ALWAYS_MOVE_FIELD_NUMBER: _ClassVar[int]
    HOOKED_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    PREFETCHED_FIELD_NUMBER: _ClassVar[int]
    MORE_PARTS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    AGE_FIELD_NUMBER: _ClassVar[int]
    source: Selection
    destinations: _containers.RepeatedCompositeFieldContainer[Selection]
    version: int
    min_version: int
    pulling_rank: int
    hints: _values_pb2.Hints
    verify: bool
    tag: str
    when_ready: bool
    always_move: bool
    hooked: bool
    resumed: bool
    prefetched: str
    more_parts: _containers.RepeatedCompositeFieldContainer[Part]
    layers: _containers.RepeatedCompositeFieldContainer[_values_pb2.Names]
    age: float
    def __init__(self, source: _Optional[_Union[Selection, _Mapping]] = ..., destinations: _Optional[_Iterable[_Union[Selection, _Mapping]]] = ..., version: _Optional[int] = ..., min_version: _Optional[int] = ..., pulling_rank: _Optional[int] = ..., hints: _Optional[_Union[_values_pb2.Hints, _Mapping]] = ..., verify: bool = ..., tag: _Optional[str] = ..., when_ready: bool = ..., always_move: bool = ..., hooked: bool = ..., resumed: bool = ..., prefetched: _Optional[str] = ..., more_parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., layers: _Optional[_Iterable[_Union[_values_pb2.Names, _Mapping]]] = ..., age: _Optional[float] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("source", "destination")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    source: Selection
    destination: Selection
    def __init__(self, source: _Optional[_Union[Selection, _Mapping]] = ..., destination: _Optional[_Union[Selection, _Mapping]] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("set", "tensors", "dims", "span")
    SET_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    SPAN_FIELD_NUMBER: _ClassVar[int]
    set: str
    tensors: _values_pb2.Names
    dims: _containers.RepeatedCompositeFieldContainer[DimSelection]
    span: Span
    def __init__(self, set: _Optional[str] = ..., tensors: _Optional[_Union[_values_pb2.Names, _Mapping]] = ..., dims: _Optional[_Iterable[_Union[DimSelection, _Mapping]]] = ..., span: _Optional[_Union[Span, _Mapping]] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("dim", "start", "stop")
    DIM_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    dim: str
    start: int
    stop: int
    def __init__(self, dim: _Optional[str] = ..., start: _Optional[int] = ..., stop: _Optional[int] = ...) -> None: ...

class DimSelection(_message.Message):
    __slots__ = ("dim", "indices", "slice")
    DIM_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    dim: str
    indices: bytes
    slice: Slice
    def __init__(self, dim: _Optional[str] = ..., indices: _Optional[bytes] = ..., slice: _Optional[_Union[Slice, _Mapping]] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("start", "stop", "step")
    START_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    start: int
    stop: int
    step: int
    def __init__(self, start: _Optional[int] = ..., stop: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Tag(_message.Message):
    __slots__ = ("set", "rank", "tag", "layers")
    SET_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    set: str
    rank: int
    tag: str
    layers: int
    def __init__(self, set: _Optional[str] = ..., rank: _Optional[int] = ..., tag: _Optional[str] = ..., layers: _Optional[int] = ...) -> None: ...

class NodeCall(_message.Message):
    __slots__ = ("node", "payload")
    NODE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    node: str
    payload: bytes
    def __init__(self, node: _Optional[str] = ..., payload: _Optional[bytes] = ...) -> None: ...

class CopyResult(_message.Message):
    __slots__ = ("destinations", "bytes", "traffic", "planning_seconds", "verify_seconds", "verified")
    class Destination(_message.Message):
        __slots__ = ("name", "error", "version", "warnings")
        NAME_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        WARNINGS_FIELD_NUMBER: _ClassVar[int]
        name: str
        error: _values_pb2.Error
        version: int
        warnings: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, name: _Optional[str] = ..., error: _Optional[_Union[_values_pb2.Error, _Mapping]] = ..., version: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...
    DESTINATIONS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    PLANNING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERIFY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    VERIFIED_FIELD_NUMBER: _ClassVar[int]
    destinations: _containers.RepeatedCompositeFieldContainer[CopyResult.Destination]
    bytes: int
    traffic: _containers.RepeatedCompositeFieldContainer[_values_pb2.Traffic]
    planning_seconds: float
    verify_seconds: float
    verified: bool
    def __init__(self, destinations: _Optional[_Iterable[_Union[CopyResult.Destination, _Mapping]]] = ..., bytes: _Optional[int] = ..., traffic: _Optional[_Iterable[_Union[_values_pb2.Traffic, _Mapping]]] = ..., planning_seconds: _Optional[float] = ..., verify_seconds: _Optional[float] = ..., verified: bool = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("written", "total", "waiting_for")
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    written: int
    total: int
    waiting_for: str
    def __init__(self, written: _Optional[int] = ..., total: _Optional[int] = ..., waiting_for: _Optional[str] = ...) -> None: ...

class Traces(_message.Message):
    __slots__ = ("processes",)
    class Process(_message.Message):
        __slots__ = ("label", "clock_offset_ns", "data")
        LABEL_FIELD_NUMBER: _ClassVar[int]
        CLOCK_OFFSET_NS_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        label: str
        clock_offset_ns: int
        data: bytes
        def __init__(self, label: _Optional[str] = ..., clock_offset_ns: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...
    PROCESSES_FIELD_NUMBER: _ClassVar[int]
    processes: _containers.RepeatedCompositeFieldContainer[Traces.Process]
    def __init__(self, processes: _Optional[_Iterable[_Union[Traces.Process, _Mapping]]] = ...) -> None: ...
