from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Error(_message.Message):
    __slots__ = ("kind", "message", "node")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FAILED: _ClassVar[Error.Kind]
        INPUT: _ClassVar[Error.Kind]
        TIMEOUT: _ClassVar[Error.Kind]
        CANCELLED: _ClassVar[Error.Kind]
        LINK: _ClassVar[Error.Kind]
    FAILED: Error.Kind
    INPUT: Error.Kind
    TIMEOUT: Error.Kind
    CANCELLED: Error.Kind
    LINK: Error.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    kind: Error.Kind
    message: str
    node: str
    def __init__(self, kind: _Optional[_Union[Error.Kind, str]] = ..., message: _Optional[str] = ..., node: _Optional[str] = ...) -> None: ...

class RegisterSet(_message.Message):
    __slots__ = ("sizes",)
    SIZES_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("name", "registers", "uuid")
    NAME_FIELD_NUMBER: _ClassVar[int]
    REGISTERS_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    name: str
    registers: RegisterSet
    uuid: str
    def __init__(self, name: _Optional[str] = ..., registers: _Optional[_Union[RegisterSet, _Mapping]] = ..., uuid: _Optional[str] = ...) -> None: ...

class DeviceId(_message.Message):
    __slots__ = ("node", "name")
    NODE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    node: str
    name: str
    def __init__(self, node: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class Membership(_message.Message):
    __slots__ = ("network", "bandwidth", "address", "transport", "nics", "nic_of", "outbound_only", "encrypt", "compress")
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    NICS_FIELD_NUMBER: _ClassVar[int]
    NIC_OF_FIELD_NUMBER: _ClassVar[int]
    OUTBOUND_ONLY_FIELD_NUMBER: _ClassVar[int]
    ENCRYPT_FIELD_NUMBER: _ClassVar[int]
    COMPRESS_FIELD_NUMBER: _ClassVar[int]
    network: str
    bandwidth: float
    address: str
    transport: int
    nics: int
    nic_of: _containers.RepeatedCompositeFieldContainer[GpuNic]
    outbound_only: bool
    encrypt: bool
    compress: bool
    def __init__(self, network: _Optional[str] = ..., bandwidth: _Optional[float] = ..., address: _Optional[str] = ..., transport: _Optional[int] = ..., nics: _Optional[int] = ..., nic_of: _Optional[_Iterable[_Union[GpuNic, _Mapping]]] = ..., outbound_only: bool = ..., encrypt: bool = ..., compress: bool = ...) -> None: ...

class GpuNic(_message.Message):
    __slots__ = ("gpu", "nic")
    GPU_FIELD_NUMBER: _ClassVar[int]
    NIC_FIELD_NUMBER: _ClassVar[int]
    gpu: str
    nic: int
    def __init__(self, gpu: _Optional[str] = ..., nic: _Optional[int] = ...) -> None: ...

class Fabric(_message.Message):
    __slots__ = ("name", "devices", "bandwidth")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    name: str
    devices: _containers.RepeatedScalarFieldContainer[str]
    bandwidth: float
    def __init__(self, name: _Optional[str] = ..., devices: _Optional[_Iterable[str]] = ..., bandwidth: _Optional[float] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("name", "devices", "networks", "fabrics", "nccl", "peer_access", "max_communicators", "no_tls")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    NETWORKS_FIELD_NUMBER: _ClassVar[int]
    FABRICS_FIELD_NUMBER: _ClassVar[int]
    NCCL_FIELD_NUMBER: _ClassVar[int]
    PEER_ACCESS_FIELD_NUMBER: _ClassVar[int]
    MAX_COMMUNICATORS_FIELD_NUMBER: _ClassVar[int]
    NO_TLS_FIELD_NUMBER: _ClassVar[int]
    name: str
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    networks: _containers.RepeatedCompositeFieldContainer[Membership]
    fabrics: _containers.RepeatedCompositeFieldContainer[Fabric]
    nccl: str
    peer_access: _containers.RepeatedCompositeFieldContainer[Names]
    max_communicators: int
    no_tls: str
    def __init__(self, name: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., networks: _Optional[_Iterable[_Union[Membership, _Mapping]]] = ..., fabrics: _Optional[_Iterable[_Union[Fabric, _Mapping]]] = ..., nccl: _Optional[str] = ..., peer_access: _Optional[_Iterable[_Union[Names, _Mapping]]] = ..., max_communicators: _Optional[int] = ..., no_tls: _Optional[str] = ...) -> None: ...

class Uplink(_message.Message):
    __slots__ = ("first", "second", "bandwidth", "encrypt", "compress")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    SECOND_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_FIELD_NUMBER: _ClassVar[int]
    ENCRYPT_FIELD_NUMBER: _ClassVar[int]
    COMPRESS_FIELD_NUMBER: _ClassVar[int]
    first: str
    second: str
    bandwidth: float
    encrypt: bool
    compress: bool
    def __init__(self, first: _Optional[str] = ..., second: _Optional[str] = ..., bandwidth: _Optional[float] = ..., encrypt: bool = ..., compress: bool = ...) -> None: ...

class Topology(_message.Message):
    __slots__ = ("nodes", "uplinks")
    NODES_FIELD_NUMBER: _ClassVar[int]
    UPLINKS_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    uplinks: _containers.RepeatedCompositeFieldContainer[Uplink]
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., uplinks: _Optional[_Iterable[_Union[Uplink, _Mapping]]] = ...) -> None: ...

class Holding(_message.Message):
    __slots__ = ("dtype", "shape", "dims", "box_count", "boxes", "format", "is_scales")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    BOX_COUNT_FIELD_NUMBER: _ClassVar[int]
    BOXES_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    IS_SCALES_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    dims: _containers.RepeatedScalarFieldContainer[str]
    box_count: int
    boxes: _containers.RepeatedScalarFieldContainer[int]
    format: int
    is_scales: bool
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., dims: _Optional[_Iterable[str]] = ..., box_count: _Optional[int] = ..., boxes: _Optional[_Iterable[int]] = ..., format: _Optional[int] = ..., is_scales: bool = ...) -> None: ...

class RankLayout(_message.Message):
    __slots__ = ("catalog", "holdings")
    CATALOG_FIELD_NUMBER: _ClassVar[int]
    HOLDINGS_FIELD_NUMBER: _ClassVar[int]
    catalog: bytes
    holdings: _containers.RepeatedCompositeFieldContainer[Holding]
    def __init__(self, catalog: _Optional[bytes] = ..., holdings: _Optional[_Iterable[_Union[Holding, _Mapping]]] = ...) -> None: ...

class SetLayout(_message.Message):
    __slots__ = ("name", "ranks", "devices")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    name: str
    ranks: _containers.RepeatedCompositeFieldContainer[RankLayout]
    devices: _containers.RepeatedCompositeFieldContainer[DeviceId]
    def __init__(self, name: _Optional[str] = ..., ranks: _Optional[_Iterable[_Union[RankLayout, _Mapping]]] = ..., devices: _Optional[_Iterable[_Union[DeviceId, _Mapping]]] = ...) -> None: ...

class Hints(_message.Message):
    __slots__ = ("force_relays", "forbid_relays", "max_paths", "chunk_size", "only_networks")
    FORCE_RELAYS_FIELD_NUMBER: _ClassVar[int]
    FORBID_RELAYS_FIELD_NUMBER: _ClassVar[int]
    MAX_PATHS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_SIZE_FIELD_NUMBER: _ClassVar[int]
    ONLY_NETWORKS_FIELD_NUMBER: _ClassVar[int]
    force_relays: _containers.RepeatedScalarFieldContainer[str]
    forbid_relays: _containers.RepeatedScalarFieldContainer[str]
    max_paths: int
    chunk_size: int
    only_networks: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, force_relays: _Optional[_Iterable[str]] = ..., forbid_relays: _Optional[_Iterable[str]] = ..., max_paths: _Optional[int] = ..., chunk_size: _Optional[int] = ..., only_networks: _Optional[_Iterable[str]] = ...) -> None: ...

class Names(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class Traffic(_message.Message):
    __slots__ = ("sender", "receiver", "network", "bytes", "seconds")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    NETWORK_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    sender: str
    receiver: str
    network: str
    bytes: int
    seconds: float
    def __init__(self, sender: _Optional[str] = ..., receiver: _Optional[str] = ..., network: _Optional[str] = ..., bytes: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...
