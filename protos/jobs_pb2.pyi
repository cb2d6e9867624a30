from tensorway.protos import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Request(_message.Message):
    __slots__ = ("inspect", "check", "create", "stage", "commit", "prune", "finish", "release", "resolve")
    INSPECT_FIELD_NUMBER: _ClassVar[int]
    CHECK_FIELD_NUMBER: _ClassVar[int]
    CREATE_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    PRUNE_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    RESOLVE_FIELD_NUMBER: _ClassVar[int]
    inspect: Inspect
    check: Sets
    create: Sets
    stage: Sets
    commit: _values_pb2.Names
    prune: _values_pb2.Names
    finish: _values_pb2.Names
    release: _values_pb2.Names
    resolve: str
    def __init__(self, inspect: _Optional[_Union[Inspect, _Mapping]] = ..., check: _Optional[_Union[Sets, _Mapping]] = ..., create: _Optional[_Union[Sets, _Mapping]] = ..., stage: _Optional[_Union[Sets, _Mapping]] = ..., commit: _Optional[_Union[_values_pb2.Names, _Mapping]] = ..., prune: _Optional[_Union[_values_pb2.Names, _Mapping]] = ..., finish: _Optional[_Union[_values_pb2.Names, _Mapping]] = ..., release: _Optional[_Union[_values_pb2.Names, _Mapping]] = ..., resolve: _Optional[str] = ...) -> None: ...

class Inspect(_message.Message):
    __slots__ = ("path", "tensors", "companions", "all_companions", "timeout")
    PATH_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    COMPANIONS_FIELD_NUMBER: _ClassVar[int]
    ALL_COMPANIONS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    path: str
    tensors: bool
    companions: bool
    all_companions: bool
    timeout: float
    def __init__(self, path: _Optional[str] = ..., tensors: bool = ..., companions: bool = ..., all_companions: bool = ..., timeout: _Optional[float] = ...) -> None: ...

class Sets(_message.Message):
    __slots__ = ("sets", "companions")
    class CompanionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    SETS_FIELD_NUMBER: _ClassVar[int]
    COMPANIONS_FIELD_NUMBER: _ClassVar[int]
    sets: _containers.RepeatedCompositeFieldContainer[Set]
    companions: _containers.ScalarMap[str, bytes]
    def __init__(self, sets: _Optional[_Iterable[_Union[Set, _Mapping]]] = ..., companions: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Set(_message.Message):
    __slots__ = ("name", "world_size", "ranks", "load", "pattern", "save", "save_model", "save_id", "cast", "weights_name", "companion_names")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    PATTERN_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    SAVE_MODEL_FIELD_NUMBER: _ClassVar[int]
    SAVE_ID_FIELD_NUMBER: _ClassVar[int]
    CAST_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_NAME_FIELD_NUMBER: _ClassVar[int]
    COMPANION_NAMES_FIELD_NUMBER: _ClassVar[int]
    name: str
    world_size: int
    ranks: _containers.RepeatedCompositeFieldContainer[Rank]
    load: str
    pattern: bool
    save: str
    save_model: str
    save_id: str
    cast: int
    weights_name: str
    companion_names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., world_size: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[Rank, _Mapping]]] = ..., load: _Optional[str] = ..., pattern: bool = ..., save: _Optional[str] = ..., save_model: _Optional[str] = ..., save_id: _Optional[str] = ..., cast: _Optional[int] = ..., weights_name: _Optional[str] = ..., companion_names: _Optional[_Iterable[str]] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("rank", "device", "layout", "uuid")
    RANK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    rank: int
    device: str
    layout: _values_pb2.RankLayout
    uuid: str
    def __init__(self, rank: _Optional[int] = ..., device: _Optional[str] = ..., layout: _Optional[_Union[_values_pb2.RankLayout, _Mapping]] = ..., uuid: _Optional[str] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("error", "stored", "save_id", "companions", "weights_name", "left_out", "saves_all_companions", "machine", "available_memory", "names", "resolved", "from_cache")
    class CompanionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    ERROR_FIELD_NUMBER: _ClassVar[int]
    STORED_FIELD_NUMBER: _ClassVar[int]
    SAVE_ID_FIELD_NUMBER: _ClassVar[int]
    COMPANIONS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_NAME_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    SAVES_ALL_COMPANIONS_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    AVAILABLE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    RESOLVED_FIELD_NUMBER: _ClassVar[int]
    FROM_CACHE_FIELD_NUMBER: _ClassVar[int]
    error: _values_pb2.Error
    stored: _values_pb2.RankLayout
    save_id: str
    companions: _containers.ScalarMap[str, bytes]
    weights_name: str
    left_out: _containers.RepeatedScalarFieldContainer[str]
    saves_all_companions: bool
    machine: str
    available_memory: int
    names: _containers.RepeatedScalarFieldContainer[str]
    resolved: str
    from_cache: bool
    def __init__(self, error: _Optional[_Union[_values_pb2.Error, _Mapping]] = ..., stored: _Optional[_Union[_values_pb2.RankLayout, _Mapping]] = ..., save_id: _Optional[str] = ..., companions: _Optional[_Mapping[str, bytes]] = ..., weights_name: _Optional[str] = ..., left_out: _Optional[_Iterable[str]] = ..., saves_all_companions: bool = ..., machine: _Optional[str] = ..., available_memory: _Optional[int] = ..., names: _Optional[_Iterable[str]] = ..., resolved: _Optional[str] = ..., from_cache: bool = ...) -> None: ...
