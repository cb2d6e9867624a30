from tensorway.protos import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Run(_message.Message):
    __slots__ = ("attempt", "transfer", "plan_id", "slots", "endpoints", "source", "destination", "coding")
    class Slots(_message.Message):
        __slots__ = ("device", "slots")
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        SLOTS_FIELD_NUMBER: _ClassVar[int]
        device: str
        slots: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, device: _Optional[str] = ..., slots: _Optional[_Iterable[int]] = ...) -> None: ...
    class Endpoint(_message.Message):
        __slots__ = ("device", "network", "host", "port", "binds_proof")
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        NETWORK_FIELD_NUMBER: _ClassVar[int]
        HOST_FIELD_NUMBER: _ClassVar[int]
        PORT_FIELD_NUMBER: _ClassVar[int]
        BINDS_PROOF_FIELD_NUMBER: _ClassVar[int]
        device: _values_pb2.DeviceId
        network: str
        host: str
        port: int
        binds_proof: bool
        def __init__(self, device: _Optional[_Union[_values_pb2.DeviceId, _Mapping]] = ..., network: _Optional[str] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., binds_proof: bool = ...) -> None: ...
    class Coding(_message.Message):
        __slots__ = ("base",)
        BASE_FIELD_NUMBER: _ClassVar[int]
        base: int
        def __init__(self, base: _Optional[int] = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    PLAN_ID_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    CODING_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    transfer: str
    plan_id: bytes
    slots: _containers.RepeatedCompositeFieldContainer[Run.Slots]
    endpoints: _containers.RepeatedCompositeFieldContainer[Run.Endpoint]
    source: Picks
    destination: Picks
    coding: Run.Coding
    def __init__(self, attempt: _Optional[int] = ..., transfer: _Optional[str] = ..., plan_id: _Optional[bytes] = ..., slots: _Optional[_Iterable[_Union[Run.Slots, _Mapping]]] = ..., endpoints: _Optional[_Iterable[_Union[Run.Endpoint, _Mapping]]] = ..., source: _Optional[_Union[Picks, _Mapping]] = ..., destination: _Optional[_Union[Picks, _Mapping]] = ..., coding: _Optional[_Union[Run.Coding, _Mapping]] = ...) -> None: ...

class Picks(_message.Message):
    __slots__ = ("fixed", "paged_dims", "pages")
    class FixedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    FIXED_FIELD_NUMBER: _ClassVar[int]
    PAGED_DIMS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    fixed: _containers.ScalarMap[str, bytes]
    paged_dims: _containers.RepeatedScalarFieldContainer[str]
    pages: bytes
    def __init__(self, fixed: _Optional[_Mapping[str, bytes]] = ..., paged_dims: _Optional[_Iterable[str]] = ..., pages: _Optional[bytes] = ...) -> None: ...

class RunProgress(_message.Message):
    __slots__ = ("attempt", "written", "moved", "waiting_for")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    MOVED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    written: int
    moved: int
    waiting_for: _containers.RepeatedCompositeFieldContainer[_values_pb2.DeviceId]
    def __init__(self, attempt: _Optional[int] = ..., written: _Optional[int] = ..., moved: _Optional[int] = ..., waiting_for: _Optional[_Iterable[_Union[_values_pb2.DeviceId, _Mapping]]] = ...) -> None: ...

class Finished(_message.Message):
    __slots__ = ("attempt", "error", "written", "traffic", "broken_sets")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    TRAFFIC_FIELD_NUMBER: _ClassVar[int]
    BROKEN_SETS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    error: _values_pb2.Error
    written: int
    traffic: _containers.RepeatedCompositeFieldContainer[_values_pb2.Traffic]
    broken_sets: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, attempt: _Optional[int] = ..., error: _Optional[_Union[_values_pb2.Error, _Mapping]] = ..., written: _Optional[int] = ..., traffic: _Optional[_Iterable[_Union[_values_pb2.Traffic, _Mapping]]] = ..., broken_sets: _Optional[_Iterable[str]] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ("tensor", "shard", "offset", "extent", "dtype", "dims")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    EXTENT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    tensor: str
    shard: int
    offset: _containers.RepeatedScalarFieldContainer[int]
    extent: _containers.RepeatedScalarFieldContainer[int]
    dtype: int
    dims: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, tensor: _Optional[str] = ..., shard: _Optional[int] = ..., offset: _Optional[_Iterable[int]] = ..., extent: _Optional[_Iterable[int]] = ..., dtype: _Optional[int] = ..., dims: _Optional[_Iterable[str]] = ...) -> None: ...

class Regions(_message.Message):
    __slots__ = ("regions",)
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    regions: _containers.RepeatedCompositeFieldContainer[Region]
    def __init__(self, regions: _Optional[_Iterable[_Union[Region, _Mapping]]] = ...) -> None: ...
