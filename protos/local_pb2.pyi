from tensorway.protos import coordinator_pb2 as _coordinator_pb2
from tensorway.protos import requests_pb2 as _requests_pb2
from tensorway.protos import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class MemoryMap(_message.Message):
    __slots__ = ("segments", "segment", "offset", "strides")
    class Segment(_message.Message):
        __slots__ = ("size", "cuda_handle", "vmm_sizes", "vmm_address")
        SIZE_FIELD_NUMBER: _ClassVar[int]
        CUDA_HANDLE_FIELD_NUMBER: _ClassVar[int]
        VMM_SIZES_FIELD_NUMBER: _ClassVar[int]
        VMM_ADDRESS_FIELD_NUMBER: _ClassVar[int]
        size: int
        cuda_handle: bytes
        vmm_sizes: _containers.RepeatedScalarFieldContainer[int]
        vmm_address: int
        def __init__(self, size: _Optional[int] = ..., cuda_handle: _Optional[bytes] = ..., vmm_sizes: _Optional[_Iterable[int]] = ..., vmm_address: _Optional[int] = ...) -> None: ...
    SEGMENTS_FIELD_NUMBER: _ClassVar[int]
    SEGMENT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    STRIDES_FIELD_NUMBER: _ClassVar[int]
    segments: _containers.RepeatedCompositeFieldContainer[MemoryMap.Segment]
    segment: bytes
    offset: bytes
    strides: bytes
    def __init__(self, segments: _Optional[_Iterable[_Union[MemoryMap.Segment, _Mapping]]] = ..., segment: _Optional[bytes] = ..., offset: _Optional[bytes] = ..., strides: _Optional[bytes] = ...) -> None: ...

class Memory(_message.Message):
    __slots__ = ("banks", "originals", "process", "history_size")
    BANKS_FIELD_NUMBER: _ClassVar[int]
    ORIGINALS_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_SIZE_FIELD_NUMBER: _ClassVar[int]
    banks: _containers.RepeatedCompositeFieldContainer[MemoryMap]
    originals: MemoryMap
    process: bytes
    history_size: int
    def __init__(self, banks: _Optional[_Iterable[_Union[MemoryMap, _Mapping]]] = ..., originals: _Optional[_Union[MemoryMap, _Mapping]] = ..., process: _Optional[bytes] = ..., history_size: _Optional[int] = ...) -> None: ...

class ToAgent(_message.Message):
    __slots__ = ("id", "request", "attach", "remap", "lock", "unlock", "suspend", "detach", "finalized", "pong", "abandon", "handles")
    ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    REMAP_FIELD_NUMBER: _ClassVar[int]
    LOCK_FIELD_NUMBER: _ClassVar[int]
    UNLOCK_FIELD_NUMBER: _ClassVar[int]
    SUSPEND_FIELD_NUMBER: _ClassVar[int]
    DETACH_FIELD_NUMBER: _ClassVar[int]
    FINALIZED_FIELD_NUMBER: _ClassVar[int]
    PONG_FIELD_NUMBER: _ClassVar[int]
    ABANDON_FIELD_NUMBER: _ClassVar[int]
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    id: int
    request: _requests_pb2.Request
    attach: Attach
    remap: Remap
    lock: Lock
    unlock: Unlock
    suspend: Suspend
    detach: int
    finalized: _requests_pb2.Reply
    pong: bool
    abandon: int
    handles: Handles
    def __init__(self, id: _Optional[int] = ..., request: _Optional[_Union[_requests_pb2.Request, _Mapping]] = ..., attach: _Optional[_Union[Attach, _Mapping]] = ..., remap: _Optional[_Union[Remap, _Mapping]] = ..., lock: _Optional[_Union[Lock, _Mapping]] = ..., unlock: _Optional[_Union[Unlock, _Mapping]] = ..., suspend: _Optional[_Union[Suspend, _Mapping]] = ..., detach: _Optional[int] = ..., finalized: _Optional[_Union[_requests_pb2.Reply, _Mapping]] = ..., pong: bool = ..., abandon: _Optional[int] = ..., handles: _Optional[_Union[Handles, _Mapping]] = ...) -> None: ...

class ToClient(_message.Message):
    __slots__ = ("welcome", "reply", "finalize", "ping")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    FINALIZE_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    reply: _requests_pb2.Reply
    finalize: Finalize
    ping: float
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., reply: _Optional[_Union[_requests_pb2.Reply, _Mapping]] = ..., finalize: _Optional[_Union[Finalize, _Mapping]] = ..., ping: _Optional[float] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("node", "deadline", "release", "features")
    NODE_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    node: _values_pb2.Node
    deadline: float
    release: str
    features: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, node: _Optional[_Union[_values_pb2.Node, _Mapping]] = ..., deadline: _Optional[float] = ..., release: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ...) -> None: ...

class Attach(_message.Message):
    __slots__ = ("rank", "memory", "timeout")
    RANK_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    rank: _coordinator_pb2.Rank
    memory: Memory
    timeout: float
    def __init__(self, rank: _Optional[_Union[_coordinator_pb2.Rank, _Mapping]] = ..., memory: _Optional[_Union[Memory, _Mapping]] = ..., timeout: _Optional[float] = ...) -> None: ...

class Handles(_message.Message):
    __slots__ = ("attachment", "already_passed")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    ALREADY_PASSED_FIELD_NUMBER: _ClassVar[int]
    attachment: int
    already_passed: int
    def __init__(self, attachment: _Optional[int] = ..., already_passed: _Optional[int] = ...) -> None: ...

class Remap(_message.Message):
    __slots__ = ("attachment", "memory", "keep_version")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    KEEP_VERSION_FIELD_NUMBER: _ClassVar[int]
    attachment: int
    memory: Memory
    keep_version: bool
    def __init__(self, attachment: _Optional[int] = ..., memory: _Optional[_Union[Memory, _Mapping]] = ..., keep_version: bool = ...) -> None: ...

class Lock(_message.Message):
    __slots__ = ("attachment", "write", "timeout")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    WRITE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    attachment: int
    write: int
    timeout: float
    def __init__(self, attachment: _Optional[int] = ..., write: _Optional[int] = ..., timeout: _Optional[float] = ...) -> None: ...

class Unlock(_message.Message):
    __slots__ = ("attachment", "lock", "history")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    LOCK_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    attachment: int
    lock: int
    history: _coordinator_pb2.History
    def __init__(self, attachment: _Optional[int] = ..., lock: _Optional[int] = ..., history: _Optional[_Union[_coordinator_pb2.History, _Mapping]] = ...) -> None: ...

class Suspend(_message.Message):
    __slots__ = ("attachment", "timeout")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    attachment: int
    timeout: float
    def __init__(self, attachment: _Optional[int] = ..., timeout: _Optional[float] = ...) -> None: ...

class Finalize(_message.Message):
    __slots__ = ("id", "attachment", "tensors", "pull", "overlapping")
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    PULL_FIELD_NUMBER: _ClassVar[int]
    OVERLAPPING_FIELD_NUMBER: _ClassVar[int]
    id: int
    attachment: int
    tensors: _values_pb2.Names
    pull: int
    overlapping: _values_pb2.Names
    def __init__(self, id: _Optional[int] = ..., attachment: _Optional[int] = ..., tensors: _Optional[_Union[_values_pb2.Names, _Mapping]] = ..., pull: _Optional[int] = ..., overlapping: _Optional[_Union[_values_pb2.Names, _Mapping]] = ...) -> None: ...
