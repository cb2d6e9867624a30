"""Holds the VMM handles that a client passes ahead of an attach or a remap.

The agent keeps each handle's descriptor open for as long as the memory is attached, because a
restarted worker, or that of a peer GPU, has to import it later.
"""

import resource

from tensorway.core.errors import InputError
from tensorway.protos.local_pb2 import Handles, ToAgent
from tensorway.protos.streams.framing import close_all

# Handles may take this share of the agent's open files. It needs the rest to go on serving.
_SHARE_OF_OPEN_FILES = 0.75


class PassedHandles:
    def __init__(self) -> None:
        self._fds: dict[int, list[int]] = {}  # by attachment

    def add(self, batch: Handles, fds: list[int]) -> None:
        """Empties `fds` if it accepts them."""
        if not batch.already_passed:
            self.drop(batch.attachment)
        if batch.already_passed != len(self._fds.get(batch.attachment, ())):
            raise InputError("a batch of handles does not follow the one before it")
        if not fds:
            return
        # A new descriptor gets the lowest free number, so at least that many are open.
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if max(fds) > limit * _SHARE_OF_OPEN_FILES:
            raise InputError(
                f"the agent may open only {limit:,} files, and needs one for each allocation of "
                "GPU memory: raise its hard limit (ulimit -Hn)"
            )
        self._fds.setdefault(batch.attachment, []).extend(fds)
        fds.clear()

    def take(self, message: ToAgent) -> list[int]:
        """Gives up what was passed for the rank that `message` maps or detaches."""
        match message.WhichOneof("kind"):
            case "attach":
                return self._fds.pop(message.attach.rank.state.attachment, [])
            case "remap":
                return self._fds.pop(message.remap.attachment, [])
            case "detach":
                return self._fds.pop(message.detach, [])
        return []

    def drop(self, attachment: int) -> None:
        close_all(self._fds.pop(attachment, []))

    def close(self) -> None:
        for attachment in list(self._fds):
            self.drop(attachment)
