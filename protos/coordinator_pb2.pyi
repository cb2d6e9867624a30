from tensorway.protos import grants_pb2 as _grants_pb2
from tensorway.protos import requests_pb2 as _requests_pb2
from tensorway.protos import runs_pb2 as _runs_pb2
from tensorway.protos import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeNodeRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class DescribeNodeResponse(_message.Message):
    __slots__ = ("deadline", "node", "registers", "features", "spans_machines")
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    REGISTERS_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    SPANS_MACHINES_FIELD_NUMBER: _ClassVar[int]
    deadline: float
    node: _values_pb2.Node
    registers: _values_pb2.RegisterSet
    features: _containers.RepeatedScalarFieldContainer[str]
    spans_machines: bool
    def __init__(self, deadline: _Optional[float] = ..., node: _Optional[_Union[_values_pb2.Node, _Mapping]] = ..., registers: _Optional[_Union[_values_pb2.RegisterSet, _Mapping]] = ..., features: _Optional[_Iterable[str]] = ..., spans_machines: bool = ...) -> None: ...

class OnboardNodeAgentRequest(_message.Message):
    __slots__ = ("node", "incarnation", "uplinks", "ports", "ranks", "release", "features", "share", "kept_sets")
    NODE_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    UPLINKS_FIELD_NUMBER: _ClassVar[int]
    PORTS_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    KEPT_SETS_FIELD_NUMBER: _ClassVar[int]
    node: _values_pb2.Node
    incarnation: int
    uplinks: _containers.RepeatedCompositeFieldContainer[_values_pb2.Uplink]
    ports: Ports
    ranks: _containers.RepeatedCompositeFieldContainer[Rank]
    release: str
    features: _containers.RepeatedScalarFieldContainer[str]
    share: _containers.RepeatedCompositeFieldContainer[_grants_pb2.Pool]
    kept_sets: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, node: _Optional[_Union[_values_pb2.Node, _Mapping]] = ..., incarnation: _Optional[int] = ..., uplinks: _Optional[_Iterable[_Union[_values_pb2.Uplink, _Mapping]]] = ..., ports: _Optional[_Union[Ports, _Mapping]] = ..., ranks: _Optional[_Iterable[_Union[Rank, _Mapping]]] = ..., release: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ..., share: _Optional[_Iterable[_Union[_grants_pb2.Pool, _Mapping]]] = ..., kept_sets: _Optional[_Iterable[str]] = ...) -> None: ...

class OnboardNodeAgentResponse(_message.Message):
    __slots__ = ("link", "incarnation", "deadline", "release", "features")
    LINK_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    link: int
    incarnation: int
    deadline: float
    release: str
    features: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, link: _Optional[int] = ..., incarnation: _Optional[int] = ..., deadline: _Optional[float] = ..., release: _Optional[str] = ..., features: _Optional[_Iterable[str]] = ...) -> None: ...

class Ports(_message.Message):
    __slots__ = ("ports",)
    class PortsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PORTS_FIELD_NUMBER: _ClassVar[int]
    ports: _containers.ScalarMap[str, int]
    def __init__(self, ports: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Marks(_message.Message):
    __slots__ = ("usual", "others")
    class OthersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    USUAL_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    usual: int
    others: _containers.ScalarMap[str, int]
    def __init__(self, usual: _Optional[int] = ..., others: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ("origin", "epoch", "number", "fidelity", "only", "marks")
    class Fidelity(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        EXACT: _ClassVar[Version.Fidelity]
        ROUNDED: _ClassVar[Version.Fidelity]
        PRIVATE: _ClassVar[Version.Fidelity]
    EXACT: Version.Fidelity
    ROUNDED: Version.Fidelity
    PRIVATE: Version.Fidelity
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FIDELITY_FIELD_NUMBER: _ClassVar[int]
    ONLY_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    origin: str
    epoch: str
    number: int
    fidelity: Version.Fidelity
    only: _values_pb2.Names
    marks: Marks
    def __init__(self, origin: _Optional[str] = ..., epoch: _Optional[str] = ..., number: _Optional[int] = ..., fidelity: _Optional[_Union[Version.Fidelity, str]] = ..., only: _Optional[_Union[_values_pb2.Names, _Mapping]] = ..., marks: _Optional[_Union[Marks, _Mapping]] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("set", "rank", "world_size", "device", "versioned", "snapshots", "layout", "state", "ties", "narrowed")
    SET_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    VERSIONED_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    TIES_FIELD_NUMBER: _ClassVar[int]
    NARROWED_FIELD_NUMBER: _ClassVar[int]
    set: str
    rank: int
    world_size: int
    device: str
    versioned: bool
    snapshots: int
    layout: _values_pb2.RankLayout
    state: RankState
    ties: _containers.RepeatedCompositeFieldContainer[_values_pb2.Names]
    narrowed: _values_pb2.Names
    def __init__(self, set: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., device: _Optional[str] = ..., versioned: bool = ..., snapshots: _Optional[int] = ..., layout: _Optional[_Union[_values_pb2.RankLayout, _Mapping]] = ..., state: _Optional[_Union[RankState, _Mapping]] = ..., ties: _Optional[_Iterable[_Union[_values_pb2.Names, _Mapping]]] = ..., narrowed: _Optional[_Union[_values_pb2.Names, _Mapping]] = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("capacity", "bases", "versions", "starts", "stops")
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    BASES_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    STOPS_FIELD_NUMBER: _ClassVar[int]
    capacity: int
    bases: _containers.RepeatedScalarFieldContainer[int]
    versions: _containers.RepeatedScalarFieldContainer[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    stops: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, capacity: _Optional[int] = ..., bases: _Optional[_Iterable[int]] = ..., versions: _Optional[_Iterable[int]] = ..., starts: _Optional[_Iterable[int]] = ..., stops: _Optional[_Iterable[int]] = ...) -> None: ...

class RankState(_message.Message):
    __slots__ = ("attachment", "versions", "latest", "writing", "suspended", "frozen", "overlaps", "history")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    LATEST_FIELD_NUMBER: _ClassVar[int]
    WRITING_FIELD_NUMBER: _ClassVar[int]
    SUSPENDED_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    OVERLAPS_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    attachment: int
    versions: _containers.RepeatedCompositeFieldContainer[Version]
    latest: int
    writing: bool
    suspended: bool
    frozen: bool
    overlaps: _containers.RepeatedCompositeFieldContainer[_values_pb2.Names]
    history: History
    def __init__(self, attachment: _Optional[int] = ..., versions: _Optional[_Iterable[_Union[Version, _Mapping]]] = ..., latest: _Optional[int] = ..., writing: bool = ..., suspended: bool = ..., frozen: bool = ..., overlaps: _Optional[_Iterable[_Union[_values_pb2.Names, _Mapping]]] = ..., history: _Optional[_Union[History, _Mapping]] = ...) -> None: ...

class Upstream(_message.Message):
    __slots__ = ("reports", "link")
    REPORTS_FIELD_NUMBER: _ClassVar[int]
    LINK_FIELD_NUMBER: _ClassVar[int]
    reports: _containers.RepeatedCompositeFieldContainer[Report]
    link: int
    def __init__(self, reports: _Optional[_Iterable[_Union[Report, _Mapping]]] = ..., link: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("id", "heartbeat", "request", "reply", "attach", "state", "detach", "prepared", "finished", "checksums", "committed", "unlocked", "ports", "draining", "round_trip", "grants", "measured", "unlocked_set")
    ID_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    ATTACH_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    DETACH_FIELD_NUMBER: _ClassVar[int]
    PREPARED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    UNLOCKED_FIELD_NUMBER: _ClassVar[int]
    PORTS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    MEASURED_FIELD_NUMBER: _ClassVar[int]
    UNLOCKED_SET_FIELD_NUMBER: _ClassVar[int]
    id: int
    heartbeat: Heartbeat
    request: _requests_pb2.Request
    reply: _requests_pb2.Reply
    attach: Rank
    state: RankState
    detach: Detach
    prepared: Prepared
    finished: _runs_pb2.Finished
    checksums: Checksums
    committed: Committed
    unlocked: bool
    ports: Ports
    draining: bool
    round_trip: float
    grants: _grants_pb2.GrantReport
    measured: Scales
    unlocked_set: str
    def __init__(self, id: _Optional[int] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., request: _Optional[_Union[_requests_pb2.Request, _Mapping]] = ..., reply: _Optional[_Union[_requests_pb2.Reply, _Mapping]] = ..., attach: _Optional[_Union[Rank, _Mapping]] = ..., state: _Optional[_Union[RankState, _Mapping]] = ..., detach: _Optional[_Union[Detach, _Mapping]] = ..., prepared: _Optional[_Union[Prepared, _Mapping]] = ..., finished: _Optional[_Union[_runs_pb2.Finished, _Mapping]] = ..., checksums: _Optional[_Union[Checksums, _Mapping]] = ..., committed: _Optional[_Union[Committed, _Mapping]] = ..., unlocked: bool = ..., ports: _Optional[_Union[Ports, _Mapping]] = ..., draining: bool = ..., round_trip: _Optional[float] = ..., grants: _Optional[_Union[_grants_pb2.GrantReport, _Mapping]] = ..., measured: _Optional[_Union[Scales, _Mapping]] = ..., unlocked_set: _Optional[str] = ...) -> None: ...

class Downstream(_message.Message):
    __slots__ = ("commands",)
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("heartbeat", "reply", "call", "prepare", "start", "abort", "verify", "commit", "release", "evict", "grants", "measure", "start_with")
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    CALL_FIELD_NUMBER: _ClassVar[int]
    PREPARE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    ABORT_FIELD_NUMBER: _ClassVar[int]
    VERIFY_FIELD_NUMBER: _ClassVar[int]
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    EVICT_FIELD_NUMBER: _ClassVar[int]
    GRANTS_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    START_WITH_FIELD_NUMBER: _ClassVar[int]
    heartbeat: Heartbeat
    reply: _requests_pb2.Reply
    call: Call
    prepare: Prepare
    start: int
    abort: int
    verify: Verify
    commit: Commit
    release: Release
    evict: Evict
    grants: _grants_pb2.GrantCommand
    measure: Measure
    start_with: Scales
    def __init__(self, heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., reply: _Optional[_Union[_requests_pb2.Reply, _Mapping]] = ..., call: _Optional[_Union[Call, _Mapping]] = ..., prepare: _Optional[_Union[Prepare, _Mapping]] = ..., start: _Optional[int] = ..., abort: _Optional[int] = ..., verify: _Optional[_Union[Verify, _Mapping]] = ..., commit: _Optional[_Union[Commit, _Mapping]] = ..., release: _Optional[_Union[Release, _Mapping]] = ..., evict: _Optional[_Union[Evict, _Mapping]] = ..., grants: _Optional[_Union[_grants_pb2.GrantCommand, _Mapping]] = ..., measure: _Optional[_Union[Measure, _Mapping]] = ..., start_with: _Optional[_Union[Scales, _Mapping]] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("sent_at", "runs", "deadline")
    SENT_AT_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_FIELD_NUMBER: _ClassVar[int]
    sent_at: float
    runs: _containers.RepeatedCompositeFieldContainer[_runs_pb2.RunProgress]
    deadline: float
    def __init__(self, sent_at: _Optional[float] = ..., runs: _Optional[_Iterable[_Union[_runs_pb2.RunProgress, _Mapping]]] = ..., deadline: _Optional[float] = ...) -> None: ...

class Detach(_message.Message):
    __slots__ = ("attachment", "died")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    DIED_FIELD_NUMBER: _ClassVar[int]
    attachment: int
    died: bool
    def __init__(self, attachment: _Optional[int] = ..., died: bool = ...) -> None: ...

class Evict(_message.Message):
    __slots__ = ("attachment", "reason")
    ATTACHMENT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    attachment: int
    reason: str
    def __init__(self, attachment: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class Prepare(_message.Message):
    __slots__ = ("run", "plan", "forget_plans", "sources", "destinations", "version", "tensors", "start", "retry", "brief", "pulls", "shortcut")
    RUN_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    FORGET_PLANS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    DESTINATIONS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    BRIEF_FIELD_NUMBER: _ClassVar[int]
    PULLS_FIELD_NUMBER: _ClassVar[int]
    SHORTCUT_FIELD_NUMBER: _ClassVar[int]
    run: _runs_pb2.Run
    plan: bytes
    forget_plans: _containers.RepeatedScalarFieldContainer[bytes]
    sources: _containers.RepeatedScalarFieldContainer[int]
    destinations: _containers.RepeatedScalarFieldContainer[int]
    version: Version
    tensors: _values_pb2.Names
    start: bool
    retry: bool
    brief: bool
    pulls: _containers.RepeatedScalarFieldContainer[str]
    shortcut: Shortcut
    def __init__(self, run: _Optional[_Union[_runs_pb2.Run, _Mapping]] = ..., plan: _Optional[bytes] = ..., forget_plans: _Optional[_Iterable[bytes]] = ..., sources: _Optional[_Iterable[int]] = ..., destinations: _Optional[_Iterable[int]] = ..., version: _Optional[_Union[Version, _Mapping]] = ..., tensors: _Optional[_Union[_values_pb2.Names, _Mapping]] = ..., start: bool = ..., retry: bool = ..., brief: bool = ..., pulls: _Optional[_Iterable[str]] = ..., shortcut: _Optional[_Union[Shortcut, _Mapping]] = ...) -> None: ...

class Shortcut(_message.Message):
    __slots__ = ("form", "source_sizes", "destination_sizes")
    FORM_FIELD_NUMBER: _ClassVar[int]
    SOURCE_SIZES_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_SIZES_FIELD_NUMBER: _ClassVar[int]
    form: bytes
    source_sizes: _containers.RepeatedScalarFieldContainer[int]
    destination_sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, form: _Optional[bytes] = ..., source_sizes: _Optional[_Iterable[int]] = ..., destination_sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class Prepared(_message.Message):
    __slots__ = ("attempt", "refusal", "refusing_set")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    REFUSING_SET_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    refusal: str
    refusing_set: str
    def __init__(self, attempt: _Optional[int] = ..., refusal: _Optional[str] = ..., refusing_set: _Optional[str] = ...) -> None: ...

class Measure(_message.Message):
    __slots__ = ("attempt", "recipe", "attachments")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    RECIPE_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    recipe: bytes
    attachments: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, attempt: _Optional[int] = ..., recipe: _Optional[bytes] = ..., attachments: _Optional[_Iterable[int]] = ...) -> None: ...

class Scales(_message.Message):
    __slots__ = ("attempt", "scales")
    class ScalesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    scales: _containers.ScalarMap[int, bytes]
    def __init__(self, attempt: _Optional[int] = ..., scales: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class Verify(_message.Message):
    __slots__ = ("attempt", "regions")
    class RegionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _runs_pb2.Regions
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_runs_pb2.Regions, _Mapping]] = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    regions: _containers.MessageMap[int, _runs_pb2.Regions]
    def __init__(self, attempt: _Optional[int] = ..., regions: _Optional[_Mapping[int, _runs_pb2.Regions]] = ...) -> None: ...

class Checksums(_message.Message):
    __slots__ = ("attempt", "sums", "error")
    class Sums(_message.Message):
        __slots__ = ("sums",)
        SUMS_FIELD_NUMBER: _ClassVar[int]
        sums: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, sums: _Optional[_Iterable[int]] = ...) -> None: ...
    class SumsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Checksums.Sums
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Checksums.Sums, _Mapping]] = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    sums: _containers.MessageMap[int, Checksums.Sums]
    error: _values_pb2.Error
    def __init__(self, attempt: _Optional[int] = ..., sums: _Optional[_Mapping[int, Checksums.Sums]] = ..., error: _Optional[_Union[_values_pb2.Error, _Mapping]] = ...) -> None: ...

class Commit(_message.Message):
    __slots__ = ("attempt", "versions", "each")
    class VersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Version
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    EACH_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    versions: _containers.MessageMap[str, Version]
    each: bool
    def __init__(self, attempt: _Optional[int] = ..., versions: _Optional[_Mapping[str, Version]] = ..., each: bool = ...) -> None: ...

class Committed(_message.Message):
    __slots__ = ("attempt", "errors", "destination")
    class ErrorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _values_pb2.Error
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_values_pb2.Error, _Mapping]] = ...) -> None: ...
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    errors: _containers.MessageMap[str, _values_pb2.Error]
    destination: str
    def __init__(self, attempt: _Optional[int] = ..., errors: _Optional[_Mapping[str, _values_pb2.Error]] = ..., destination: _Optional[str] = ...) -> None: ...

class Release(_message.Message):
    __slots__ = ("attempt", "keep_sources")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    KEEP_SOURCES_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    keep_sources: bool
    def __init__(self, attempt: _Optional[int] = ..., keep_sources: bool = ...) -> None: ...

class Call(_message.Message):
    __slots__ = ("id", "session", "job", "end_session", "clock", "trace_ms")
    ID_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    END_SESSION_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    TRACE_MS_FIELD_NUMBER: _ClassVar[int]
    id: int
    session: str
    job: bytes
    end_session: bool
    clock: bool
    trace_ms: int
    def __init__(self, id: _Optional[int] = ..., session: _Optional[str] = ..., job: _Optional[bytes] = ..., end_session: bool = ..., clock: bool = ..., trace_ms: _Optional[int] = ...) -> None: ...
