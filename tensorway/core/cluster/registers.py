"""A device's staging buffers, and the slots that transfers borrow from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorway.core.arguments import as_list, whole_number
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_REGISTERS, check_limit

# Slots and chunks are multiples of the widest element, so none is ever cut in two.
SLOT_ALIGNMENT = 8


class Slot(NamedTuple):
    register: int
    offset: int
    size: int


@dataclass(frozen=True)
class RegisterSet:
    """The size in bytes of each register. A backend allocates exactly these, once."""

    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        given = as_list(self.sizes, "the sizes of registers")
        sizes = tuple(whole_number(size, "a register's size in bytes") for size in given)
        object.__setattr__(self, "sizes", sizes)
        check_limit("MAX_REGISTERS", MAX_REGISTERS, len(self.sizes), "registers")
        if any(size < SLOT_ALIGNMENT for size in self.sizes):
            raise InputError(
                f"a register holds at least {SLOT_ALIGNMENT} bytes, not {min(self.sizes)}"
            )

    @classmethod
    def uniform(cls, count: int, size: int) -> "RegisterSet":
        if (count := whole_number(count, "a count of registers")) < 0:
            raise InputError(f"a count of registers cannot be {count}")
        check_limit("MAX_REGISTERS", MAX_REGISTERS, count, "registers")
        return cls((size,) * count)

    @property
    def total(self) -> int:
        return sum(self.sizes)

    def place(self, sizes: Sequence[int], taken: Iterable[Slot] = ()) -> list[Slot] | None:
        """A slot of each size, clear of those `taken`; or None unless all of them fit."""
        gaps = self._gaps(taken)
        placed: dict[int, Slot] = {}
        for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
            size = sizes[number]
            gap = next((gap for gap in gaps if gap[2] - gap[1] >= size), None)
            if gap is None:
                return None
            placed[number] = Slot(gap[0], gap[1], size)
            gap[1] += size
        return [placed[number] for number in range(len(sizes))]

    def _gaps(self, taken: Iterable[Slot]) -> list[list[int]]:
        """[register, start, stop] of each free stretch."""
        gaps = []
        free_from = [0] * len(self.sizes)
        for register, offset, size in sorted(taken):
            if offset > free_from[register]:
                gaps.append([register, free_from[register], offset])
            free_from[register] = offset + size
        gaps += [[number, free_from[number], size] for number, size in enumerate(self.sizes)]
        return sorted(gaps)


DEFAULT_REGISTERS = RegisterSet.uniform(4, 8 << 20)
# Each chunk costs a GPU launches, so its slots are larger. As much again is pinned on the host.
DEFAULT_GPU_REGISTERS = RegisterSet.uniform(4, 64 << 20)


def registers_for(device: str, declared: RegisterSet | None = None) -> RegisterSet:
    """Those declared, or else the default for a device named `cpu:N` or `cuda:N`."""
    if declared is not None:
        return declared
    return DEFAULT_GPU_REGISTERS if device.startswith("cuda") else DEFAULT_REGISTERS
