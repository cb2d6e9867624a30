"""Recognises tensors whose memory is a mapped checkpoint file.

torch marks such memory in the same way as memory that it shares with NumPy. `sharing` must tell
them apart, because only the first kind is safe to move.
"""

from functools import cached_property
from pathlib import Path


class CheckpointMappings:
    """The addresses of this process's private mappings of safetensors and torch.save files."""

    def __init__(self) -> None:
        self._is_checkpoint_by_path: dict[str, bool] = {}

    def __contains__(self, address: int) -> bool:
        path = next((path for span, path in self._mappings if address in span), None)
        if path is not None and path not in self._is_checkpoint_by_path:
            self._is_checkpoint_by_path[path] = _is_checkpoint(Path(path))
        return path is not None and self._is_checkpoint_by_path[path]

    @cached_property
    def _mappings(self) -> list[tuple[range, str]]:
        lines = Path("/proc/self/maps").read_text(errors="surrogateescape").split("\n")
        return [
            (range(*(int(bound, 16) for bound in fields[0].split("-"))), fields[5])
            for fields in (line.split(maxsplit=5) for line in lines)
            if len(fields) == 6 and fields[1].endswith("p") and fields[5].startswith("/")
        ]


def _is_checkpoint(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(9)
    except OSError:
        return False
    # torch.save writes a zip file. safetensors starts with an 8-byte length, and then JSON.
    return start.startswith(b"PK\3\4") or start.endswith(b"\0\0\0\0{")
