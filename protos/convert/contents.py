"""A buffer's `Contents`, to and from the `Version` message.

Daemons of release 0.1.0 read and write only the message's `fidelity`, and pass its `marks` on
untouched. So both are written, and a fidelity that is worse than the marks is believed.
"""

from tensorway.core.errors import InputError
from tensorway.core.tensors.contents import Contents, Mark, Marks, VersionId
from tensorway.core.tensors.history import History
from tensorway.protos import coordinator_pb2 as pb


def encode_contents(contents: Contents) -> pb.Version:
    (origin, epoch, number), marks = contents.version, contents.marks
    message = pb.Version(origin=origin, epoch=epoch, number=number, fidelity=_fidelity(marks))
    if marks.combined:
        message.marks.usual = marks.usual
        message.marks.others.update(marks.by_name)
    if contents.only is not None:
        message.only.SetInParent()
        message.only.names.extend(contents.only)
    return message


def decode_contents(message: pb.Version) -> Contents:
    others = frozenset((name, Mark(bits)) for name, bits in message.marks.others.items())
    marks = Marks(Mark(message.marks.usual), others)
    if message.fidelity > _fidelity(marks):
        marks |= Marks(Mark.ROUNDED if message.fidelity == pb.Version.ROUNDED else Mark.CHANGED)
    only = frozenset(message.only.names) if message.HasField("only") else None
    return Contents(decode_version_id(message), marks, only)


def decode_version_id(message: pb.Version) -> VersionId:
    return VersionId(message.origin, message.epoch, message.number)


def _fidelity(marks: Marks) -> pb.Version.Fidelity:
    if marks.combined & Mark.CHANGED:
        return pb.Version.PRIVATE
    return pb.Version.ROUNDED if marks.combined & Mark.ROUNDED else pb.Version.EXACT


def encode_history(history: History) -> pb.History | None:
    return pb.History(**history._asdict()) if history.capacity else None


def decode_history(message: pb.History) -> History:
    if not message.capacity:
        return History()
    columns = message.bases, message.versions, message.starts, message.stops
    if len(set(map(len, columns))) > 1:
        raise InputError("the lists of a history must be equally long")
    return History(message.capacity, *map(tuple, columns))
