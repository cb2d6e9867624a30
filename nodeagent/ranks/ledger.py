"""The one record of what a rank's memory holds.

Nothing else changes which version a buffer has. Each method is one thing that can happen to the
memory, and must be called before the first byte changes or after the last. The coordinator gets
the result in the rank's state, and `read` reports it.
"""

from collections.abc import Collection, Iterable

from tensorway.core.errors import InputError, TensorwayError
from tensorway.core.tensors.contents import Contents, Mark, Marks, VersionId
from tensorway.core.tensors.history import History

Names = frozenset[str] | None  # None stands for all tensors


class Ledger:
    def __init__(self, set_name: str, label: str, tensors: Collection[str], buffers: int) -> None:
        self.latest: int | None = None  # the last version that the client began to write
        self.writing = False
        # The writes that can be undone. It describes snapshots, so no event but a write changes it.
        self.history = History()
        self._set_name, self._label, self._tensors = set_name, label, tensors
        self._contents: list[Contents | None] = [None] * buffers
        self._published: int | None = None  # the last version that the client finished writing
        # What the buffer held when the running copy began.
        self._before_copy: Contents | None = None
        # The tensors that an unfinished copy or write has partly overwritten. The rank stays
        # invalid until all of them have been written again.
        self._half_written: frozenset[str] | None = frozenset()
        # The error of the last pull. `read` raises it, even if the memory is intact.
        self._failure: TensorwayError | None = None

    @property
    def held(self) -> list[Contents]:
        return [contents for contents in self._contents if contents is not None]

    def number_in(self, buffer: int) -> int | None:
        contents = self._contents[buffer]
        return None if contents is None else contents.version.number

    def buffer_with(self, version: VersionId) -> int | None:
        """Gives the buffer that holds `version`, if one does.

        At a version's origin the epoch is empty, and matches any. That is safe because the
        coordinator names the rank by its attachment, which already identifies the epoch.
        """
        for buffer, contents in enumerate(self._contents):
            if contents is not None and contents.version in (version, version._replace(epoch="")):
                return buffer
        return None

    def holds_base(self, base: VersionId, names: Names) -> bool:
        """Whether these tensors have the bytes that a copy of `base` from its origin gives."""
        if (held := self._contents[0]) is None or held.version != base:
            return False
        wanted = self._tensors if names is None else names.intersection(self._tensors)
        is_changed = held.marks.combined & Mark.CHANGED and any(
            held.marks[name] & Mark.CHANGED for name in wanted
        )
        return held.covers(wanted) and not is_changed

    def readable(self) -> int:
        """Gives the number that `read` reports, or raises if the memory must not be read."""
        if self._failure is not None:
            raise TensorwayError(
                f"{self._label} cannot be read, as its last pull failed: {self._failure}"
            )
        if (number := self.number_in(0)) is None:
            intact = self._half_written == frozenset()
            why = "pull or write one" if intact else "a copy or write into it did not finish"
            raise TensorwayError(f"{self._label} holds no version: {why}")
        return number

    def check_rising(self, number: int) -> None:
        if self._published is not None and number <= self._published:
            raise InputError(
                f"{self._label} wrote version {self._published}, so it cannot write {number}"
            )

    def begin_write(self, buffer: int, number: int) -> None:
        self._contents[buffer], self.latest, self.writing = None, number, True

    def end_write(self, buffer: int, completed: bool, history: History | None = None) -> None:
        assert self.latest is not None
        self.history = history or self.history
        self.writing, self._half_written = False, frozenset() if completed else None
        if completed:
            self._contents[buffer] = Contents(VersionId(self._set_name, "", self.latest))
            self._published, self._failure = self.latest, None

    def begin_copy(self, names: Names) -> None:
        self._before_copy, self._contents[0] = self._contents[0], None
        if names is None or self._half_written is None:
            self._half_written = None
        else:
            self._half_written |= names

    def commit_copy(
        self, copied: Contents, names: Names, disturbed: Iterable[str], ran_after: bool
    ) -> None:
        """Records that a copy of `names` has completed, and left them as `copied` says.

        `disturbed` are the other tensors that share memory with those.
        """
        if names is not None:
            left = frozenset(self._tensors) if self._half_written is None else self._half_written
            self._half_written = left - names
            if self._half_written:
                raise TensorwayError(
                    f"{self._label} is still invalid: an earlier failure left tensor "
                    f"{min(self._half_written)!r} half written, and this copy did not include it"
                )
            copied = _with_the_rest(copied, names, disturbed, self._before_copy)
        if ran_after:
            copied = Contents(copied.version, copied.marks | Marks(Mark.CHANGED), copied.only)
        self._contents[0], self._half_written = copied, frozenset()
        self.latest = self._failure = self._before_copy = None

    def pull_ended(self, error: TensorwayError | None) -> None:
        self._failure = error

    def forget(self) -> None:
        """The memory has been replaced by memory with unknown values."""
        self._contents = [None] * len(self._contents)
        self._before_copy = None


def _with_the_rest(
    copied: Contents, names: frozenset[str], disturbed: Iterable[str], before: Contents | None
) -> Contents:
    """Adds the tensors that were not copied, if they were at this same version already."""
    if before is None or before.version != copied.version:
        return Contents(copied.version, copied.marks, names)
    marks = {name: copied.marks[name] for name in names} | dict.fromkeys(disturbed, Mark.CHANGED)
    only = None if before.only is None else before.only | names
    return Contents(copied.version, before.marks.replacing(marks), only)
