from tensorway.protos import local_pb2 as _local_pb2
from tensorway.protos import runs_pb2 as _runs_pb2
from tensorway.protos import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ToWorker(_message.Message):
    __slots__ = ("id", "lease_until", "setup", "map", "unmap", "load", "unload", "start", "abort", "checksum", "ping", "record", "descriptors", "dial_agent", "measure", "scales")
    class Setup(_message.Message):
        __slots__ = ("node", "devices", "listen_hosts", "link_timeout", "token", "data_ports", "tls")
        NODE_FIELD_NUMBER: _ClassVar[int]
        DEVICES_FIELD_NUMBER: _ClassVar[int]
        LISTEN_HOSTS_FIELD_NUMBER: _ClassVar[int]
        LINK_TIMEOUT_FIELD_NUMBER: _ClassVar[int]
        TOKEN_FIELD_NUMBER: _ClassVar[int]
        DATA_PORTS_FIELD_NUMBER: _ClassVar[int]
        TLS_FIELD_NUMBER: _ClassVar[int]
        node: _values_pb2.Node
        devices: _containers.RepeatedScalarFieldContainer[str]
        listen_hosts: _containers.RepeatedScalarFieldContainer[str]
        link_timeout: float
        token: str
        data_ports: _containers.RepeatedScalarFieldContainer[int]
        tls: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, node: _Optional[_Union[_values_pb2.Node, _Mapping]] = ..., devices: _Optional[_Iterable[str]] = ..., listen_hosts: _Optional[_Iterable[str]] = ..., link_timeout: _Optional[float] = ..., token: _Optional[str] = ..., data_ports: _Optional[_Iterable[int]] = ..., tls: _Optional[_Iterable[bytes]] = ...) -> None: ...
    class Map(_message.Message):
        __slots__ = ("memory", "layout", "map", "history_size")
        MEMORY_FIELD_NUMBER: _ClassVar[int]
        LAYOUT_FIELD_NUMBER: _ClassVar[int]
        MAP_FIELD_NUMBER: _ClassVar[int]
        HISTORY_SIZE_FIELD_NUMBER: _ClassVar[int]
        memory: int
        layout: _values_pb2.RankLayout
        map: _local_pb2.MemoryMap
        history_size: int
        def __init__(self, memory: _Optional[int] = ..., layout: _Optional[_Union[_values_pb2.RankLayout, _Mapping]] = ..., map: _Optional[_Union[_local_pb2.MemoryMap, _Mapping]] = ..., history_size: _Optional[int] = ...) -> None: ...
    class Load(_message.Message):
        __slots__ = ("plan_id", "plan")
        PLAN_ID_FIELD_NUMBER: _ClassVar[int]
        PLAN_FIELD_NUMBER: _ClassVar[int]
        plan_id: bytes
        plan: bytes
        def __init__(self, plan_id: _Optional[bytes] = ..., plan: _Optional[bytes] = ...) -> None: ...
    class Start(_message.Message):
        __slots__ = ("run", "memories")
        class Bound(_message.Message):
            __slots__ = ("set", "rank", "memory", "records")
            SET_FIELD_NUMBER: _ClassVar[int]
            RANK_FIELD_NUMBER: _ClassVar[int]
            MEMORY_FIELD_NUMBER: _ClassVar[int]
            RECORDS_FIELD_NUMBER: _ClassVar[int]
            set: str
            rank: int
            memory: int
            records: _containers.RepeatedScalarFieldContainer[int]
            def __init__(self, set: _Optional[str] = ..., rank: _Optional[int] = ..., memory: _Optional[int] = ..., records: _Optional[_Iterable[int]] = ...) -> None: ...
        RUN_FIELD_NUMBER: _ClassVar[int]
        MEMORIES_FIELD_NUMBER: _ClassVar[int]
        run: _runs_pb2.Run
        memories: _containers.RepeatedCompositeFieldContainer[ToWorker.Start.Bound]
        def __init__(self, run: _Optional[_Union[_runs_pb2.Run, _Mapping]] = ..., memories: _Optional[_Iterable[_Union[ToWorker.Start.Bound, _Mapping]]] = ...) -> None: ...
    class Checksum(_message.Message):
        __slots__ = ("memory", "regions")
        MEMORY_FIELD_NUMBER: _ClassVar[int]
        REGIONS_FIELD_NUMBER: _ClassVar[int]
        memory: int
        regions: _runs_pb2.Regions
        def __init__(self, memory: _Optional[int] = ..., regions: _Optional[_Union[_runs_pb2.Regions, _Mapping]] = ...) -> None: ...
    class Measure(_message.Message):
        __slots__ = ("view", "memory", "recipe")
        VIEW_FIELD_NUMBER: _ClassVar[int]
        MEMORY_FIELD_NUMBER: _ClassVar[int]
        RECIPE_FIELD_NUMBER: _ClassVar[int]
        view: int
        memory: int
        recipe: bytes
        def __init__(self, view: _Optional[int] = ..., memory: _Optional[int] = ..., recipe: _Optional[bytes] = ...) -> None: ...
    class Scales(_message.Message):
        __slots__ = ("view", "scales")
        VIEW_FIELD_NUMBER: _ClassVar[int]
        SCALES_FIELD_NUMBER: _ClassVar[int]
        view: int
        scales: bytes
        def __init__(self, view: _Optional[int] = ..., scales: _Optional[bytes] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    LEASE_UNTIL_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    MAP_FIELD_NUMBER: _ClassVar[int]
    UNMAP_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    UNLOAD_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTORS_FIELD_NUMBER: _ClassVar[int]
    DIAL_AGENT_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    id: int
    lease_until: float
    setup: ToWorker.Setup
    map: ToWorker.Map
    unmap: int
    load: ToWorker.Load
    unload: bytes
    start: ToWorker.Start
    abort: int
    checksum: ToWorker.Checksum
    ping: bool
    record: bool
    descriptors: int
    dial_agent: _runs_pb2.Run.Endpoint
    measure: ToWorker.Measure
    scales: ToWorker.Scales
    def __init__(self, id: _Optional[int] = ..., lease_until: _Optional[float] = ..., setup: _Optional[_Union[ToWorker.Setup, _Mapping]] = ..., map: _Optional[_Union[ToWorker.Map, _Mapping]] = ..., unmap: _Optional[int] = ..., load: _Optional[_Union[ToWorker.Load, _Mapping]] = ..., unload: _Optional[bytes] = ..., start: _Optional[_Union[ToWorker.Start, _Mapping]] = ..., abort: _Optional[int] = ..., checksum: _Optional[_Union[ToWorker.Checksum, _Mapping]] = ..., ping: bool = ..., record: bool = ..., descriptors: _Optional[int] = ..., dial_agent: _Optional[_Union[_runs_pb2.Run.Endpoint, _Mapping]] = ..., measure: _Optional[_Union[ToWorker.Measure, _Mapping]] = ..., scales: _Optional[_Union[ToWorker.Scales, _Mapping]] = ...) -> None: ...

class FromWorker(_message.Message):
    __slots__ = ("answer", "finished", "pong", "agent_connected")
    class Answer(_message.Message):
        __slots__ = ("id", "error", "numbers", "trace", "scales")
        ID_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        NUMBERS_FIELD_NUMBER: _ClassVar[int]
        TRACE_FIELD_NUMBER: _ClassVar[int]
        SCALES_FIELD_NUMBER: _ClassVar[int]
        id: int
        error: _values_pb2.Error
        numbers: _containers.RepeatedScalarFieldContainer[int]
        trace: bytes
        scales: bytes
        def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[_values_pb2.Error, _Mapping]] = ..., numbers: _Optional[_Iterable[int]] = ..., trace: _Optional[bytes] = ..., scales: _Optional[bytes] = ...) -> None: ...
    class Pong(_message.Message):
        __slots__ = ("runs", "counters")
        RUNS_FIELD_NUMBER: _ClassVar[int]
        COUNTERS_FIELD_NUMBER: _ClassVar[int]
        runs: _containers.RepeatedCompositeFieldContainer[_runs_pb2.RunProgress]
        counters: bytes
        def __init__(self, runs: _Optional[_Iterable[_Union[_runs_pb2.RunProgress, _Mapping]]] = ..., counters: _Optional[bytes] = ...) -> None: ...
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    PONG_FIELD_NUMBER: _ClassVar[int]
    AGENT_CONNECTED_FIELD_NUMBER: _ClassVar[int]
    answer: FromWorker.Answer
    finished: _runs_pb2.Finished
    pong: FromWorker.Pong
    agent_connected: str
    def __init__(self, answer: _Optional[_Union[FromWorker.Answer, _Mapping]] = ..., finished: _Optional[_Union[_runs_pb2.Finished, _Mapping]] = ..., pong: _Optional[_Union[FromWorker.Pong, _Mapping]] = ..., agent_connected: _Optional[str] = ...) -> None: ...
