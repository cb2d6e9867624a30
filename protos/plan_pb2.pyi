from tensorway.protos import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Table(_message.Message):
    __slots__ = ("rows", "widths", "data")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    WIDTHS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    rows: int
    widths: bytes
    data: bytes
    def __init__(self, rows: _Optional[int] = ..., widths: _Optional[bytes] = ..., data: _Optional[bytes] = ...) -> None: ...

class DimNames(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class PieceTable(_message.Message):
    __slots__ = ("rows", "classes", "dims")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    rows: Table
    classes: Table
    dims: _containers.RepeatedCompositeFieldContainer[DimNames]
    def __init__(self, rows: _Optional[_Union[Table, _Mapping]] = ..., classes: _Optional[_Union[Table, _Mapping]] = ..., dims: _Optional[_Iterable[_Union[DimNames, _Mapping]]] = ...) -> None: ...

class Binding(_message.Message):
    __slots__ = ("set_name", "rank", "is_destination", "class_table")
    SET_NAME_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    IS_DESTINATION_FIELD_NUMBER: _ClassVar[int]
    CLASS_TABLE_FIELD_NUMBER: _ClassVar[int]
    set_name: str
    rank: int
    is_destination: bool
    class_table: int
    def __init__(self, set_name: _Optional[str] = ..., rank: _Optional[int] = ..., is_destination: bool = ..., class_table: _Optional[int] = ...) -> None: ...

class Program(_message.Message):
    __slots__ = ("device", "bindings", "stages", "steps", "channels", "lanes")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    BINDINGS_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    device: _values_pb2.DeviceId
    bindings: _containers.RepeatedCompositeFieldContainer[Binding]
    stages: int
    steps: int
    channels: int
    lanes: int
    def __init__(self, device: _Optional[_Union[_values_pb2.DeviceId, _Mapping]] = ..., bindings: _Optional[_Iterable[_Union[Binding, _Mapping]]] = ..., stages: _Optional[int] = ..., steps: _Optional[int] = ..., channels: _Optional[int] = ..., lanes: _Optional[int] = ...) -> None: ...

class NodePlan(_message.Message):
    __slots__ = ("pieces", "class_tables", "programs", "stages", "steps", "channels", "lanes", "names", "channel_options")
    PIECES_FIELD_NUMBER: _ClassVar[int]
    CLASS_TABLES_FIELD_NUMBER: _ClassVar[int]
    PROGRAMS_FIELD_NUMBER: _ClassVar[int]
    STAGES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    pieces: PieceTable
    class_tables: _containers.RepeatedCompositeFieldContainer[Table]
    programs: _containers.RepeatedCompositeFieldContainer[Program]
    stages: Table
    steps: Table
    channels: Table
    lanes: Table
    names: _containers.RepeatedScalarFieldContainer[str]
    channel_options: bytes
    def __init__(self, pieces: _Optional[_Union[PieceTable, _Mapping]] = ..., class_tables: _Optional[_Iterable[_Union[Table, _Mapping]]] = ..., programs: _Optional[_Iterable[_Union[Program, _Mapping]]] = ..., stages: _Optional[_Union[Table, _Mapping]] = ..., steps: _Optional[_Union[Table, _Mapping]] = ..., channels: _Optional[_Union[Table, _Mapping]] = ..., lanes: _Optional[_Union[Table, _Mapping]] = ..., names: _Optional[_Iterable[str]] = ..., channel_options: _Optional[bytes] = ...) -> None: ...

class ProblemSet(_message.Message):
    __slots__ = ("name", "ranks", "devices")
    NAME_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    name: str
    ranks: _containers.RepeatedScalarFieldContainer[int]
    devices: _containers.RepeatedCompositeFieldContainer[_values_pb2.DeviceId]
    def __init__(self, name: _Optional[str] = ..., ranks: _Optional[_Iterable[int]] = ..., devices: _Optional[_Iterable[_Union[_values_pb2.DeviceId, _Mapping]]] = ...) -> None: ...

class NodePair(_message.Message):
    __slots__ = ("first", "second")
    FIRST_FIELD_NUMBER: _ClassVar[int]
    SECOND_FIELD_NUMBER: _ClassVar[int]
    first: str
    second: str
    def __init__(self, first: _Optional[str] = ..., second: _Optional[str] = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ("topology", "catalogs", "layouts", "catalog_of", "sources", "destinations", "names", "hints", "broken_links", "paged", "variant", "slow_links", "coded")
    class SlowLink(_message.Message):
        __slots__ = ("owner", "network", "direction", "speed")
        OWNER_FIELD_NUMBER: _ClassVar[int]
        NETWORK_FIELD_NUMBER: _ClassVar[int]
        DIRECTION_FIELD_NUMBER: _ClassVar[int]
        SPEED_FIELD_NUMBER: _ClassVar[int]
        owner: str
        network: str
        direction: str
        speed: float
        def __init__(self, owner: _Optional[str] = ..., network: _Optional[str] = ..., direction: _Optional[str] = ..., speed: _Optional[float] = ...) -> None: ...
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    CATALOGS_FIELD_NUMBER: _ClassVar[int]
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    CATALOG_OF_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    DESTINATIONS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    HINTS_FIELD_NUMBER: _ClassVar[int]
    BROKEN_LINKS_FIELD_NUMBER: _ClassVar[int]
    PAGED_FIELD_NUMBER: _ClassVar[int]
    VARIANT_FIELD_NUMBER: _ClassVar[int]
    SLOW_LINKS_FIELD_NUMBER: _ClassVar[int]
    CODED_FIELD_NUMBER: _ClassVar[int]
    topology: _values_pb2.Topology
    catalogs: _containers.RepeatedScalarFieldContainer[bytes]
    layouts: _containers.RepeatedCompositeFieldContainer[_values_pb2.RankLayout]
    catalog_of: _containers.RepeatedScalarFieldContainer[int]
    sources: _containers.RepeatedCompositeFieldContainer[ProblemSet]
    destinations: _containers.RepeatedCompositeFieldContainer[ProblemSet]
    names: _values_pb2.Names
    hints: _values_pb2.Hints
    broken_links: _containers.RepeatedCompositeFieldContainer[NodePair]
    paged: bool
    variant: bytes
    slow_links: _containers.RepeatedCompositeFieldContainer[Problem.SlowLink]
    coded: bool
    def __init__(self, topology: _Optional[_Union[_values_pb2.Topology, _Mapping]] = ..., catalogs: _Optional[_Iterable[bytes]] = ..., layouts: _Optional[_Iterable[_Union[_values_pb2.RankLayout, _Mapping]]] = ..., catalog_of: _Optional[_Iterable[int]] = ..., sources: _Optional[_Iterable[_Union[ProblemSet, _Mapping]]] = ..., destinations: _Optional[_Iterable[_Union[ProblemSet, _Mapping]]] = ..., names: _Optional[_Union[_values_pb2.Names, _Mapping]] = ..., hints: _Optional[_Union[_values_pb2.Hints, _Mapping]] = ..., broken_links: _Optional[_Iterable[_Union[NodePair, _Mapping]]] = ..., paged: bool = ..., variant: _Optional[bytes] = ..., slow_links: _Optional[_Iterable[_Union[Problem.SlowLink, _Mapping]]] = ..., coded: bool = ...) -> None: ...

class NodeShare(_message.Message):
    __slots__ = ("node", "payload", "slots", "sources", "peers", "options")
    class Slots(_message.Message):
        __slots__ = ("device", "sizes")
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        SIZES_FIELD_NUMBER: _ClassVar[int]
        device: str
        sizes: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, device: _Optional[str] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...
    class Source(_message.Message):
        __slots__ = ("set_name", "rank")
        SET_NAME_FIELD_NUMBER: _ClassVar[int]
        RANK_FIELD_NUMBER: _ClassVar[int]
        set_name: str
        rank: int
        def __init__(self, set_name: _Optional[str] = ..., rank: _Optional[int] = ...) -> None: ...
    class Peer(_message.Message):
        __slots__ = ("device", "network")
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        NETWORK_FIELD_NUMBER: _ClassVar[int]
        device: _values_pb2.DeviceId
        network: str
        def __init__(self, device: _Optional[_Union[_values_pb2.DeviceId, _Mapping]] = ..., network: _Optional[str] = ...) -> None: ...
    NODE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    node: str
    payload: bytes
    slots: _containers.RepeatedCompositeFieldContainer[NodeShare.Slots]
    sources: _containers.RepeatedCompositeFieldContainer[NodeShare.Source]
    peers: _containers.RepeatedCompositeFieldContainer[NodeShare.Peer]
    options: int
    def __init__(self, node: _Optional[str] = ..., payload: _Optional[bytes] = ..., slots: _Optional[_Iterable[_Union[NodeShare.Slots, _Mapping]]] = ..., sources: _Optional[_Iterable[_Union[NodeShare.Source, _Mapping]]] = ..., peers: _Optional[_Iterable[_Union[NodeShare.Peer, _Mapping]]] = ..., options: _Optional[int] = ...) -> None: ...

class CachedPlan(_message.Message):
    __slots__ = ("id", "written", "seconds", "nodes", "is_improvable", "fans_out", "warnings", "link_seconds", "busiest_device_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    IS_IMPROVABLE_FIELD_NUMBER: _ClassVar[int]
    FANS_OUT_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    LINK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BUSIEST_DEVICE_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: bytes
    written: int
    seconds: float
    nodes: _containers.RepeatedCompositeFieldContainer[NodeShare]
    is_improvable: bool
    fans_out: bool
    warnings: _containers.RepeatedScalarFieldContainer[str]
    link_seconds: float
    busiest_device_bytes: int
    def __init__(self, id: _Optional[bytes] = ..., written: _Optional[int] = ..., seconds: _Optional[float] = ..., nodes: _Optional[_Iterable[_Union[NodeShare, _Mapping]]] = ..., is_improvable: bool = ..., fans_out: bool = ..., warnings: _Optional[_Iterable[str]] = ..., link_seconds: _Optional[float] = ..., busiest_device_bytes: _Optional[int] = ...) -> None: ...
