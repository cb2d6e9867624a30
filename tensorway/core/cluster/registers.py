"""A device's registers, and the slots that transfers borrow from them.

A register is a buffer that a worker allocates once, at its start. A plan says only how large its
slots are. The coordinator places them in the registers for each attempt, so that attempts which run
at the same time never overlap.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorway.core.arguments import as_list, whole_number
from tensorway.core.errors import InputError
from tensorway.core.limits import MAX_REGISTERS, check_limit

# Slots and chunks are multiples of the widest dtype's size, so no element is ever cut in two.
SLOT_ALIGNMENT = 8


class Slot(NamedTuple):
    register: int
    offset: int
    size: int


@dataclass(frozen=True)
class RegisterSet:
    """The sizes in bytes of a device's registers: the buffers that a transfer passes through.

    A worker allocates exactly these, once, and needs no other memory for a transfer of any size.
    """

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
        """Return `count` registers of `size` bytes each."""
        if (count := whole_number(count, "a count of registers")) < 0:
            raise InputError(f"a count of registers cannot be {count}")
        check_limit("MAX_REGISTERS", MAX_REGISTERS, count, "registers")
        return cls((size,) * count)

    @property
    def total(self) -> int:
        return sum(self.sizes)

    def place(self, sizes: Sequence[int], taken: Iterable[Slot] = ()) -> list[Slot] | None:
        """Return one slot for each of `sizes` that avoids those `taken`, or None if not all fit."""
        return _fill_gaps(self._gaps(taken), sizes)

    def _gaps(self, taken: Iterable[Slot]) -> list[list[int]]:
        """Return [register, start, stop] for each free range."""
        gaps = []
        free_from = [0] * len(self.sizes)
        for register, offset, size in sorted(taken):
            if offset > free_from[register]:
                gaps.append([register, free_from[register], offset])
            free_from[register] = offset + size
        gaps += [[number, free_from[number], size] for number, size in enumerate(self.sizes)]
        return sorted(gaps)


def place_in_ranges(
    ranges: Sequence[Slot], sizes: Sequence[int], taken: Collection[Slot] = ()
) -> list[Slot] | None:
    """Like `RegisterSet.place`, for an owner of only these ranges of the registers."""
    gaps = []
    for register, start, size in ranges:
        stop = start + size
        for slot in sorted(s for s in taken if s.register == register and start <= s.offset < stop):
            gaps.append([register, start, slot.offset])
            start = slot.offset + slot.size
        gaps.append([register, start, stop])
    return _fill_gaps(gaps, sizes)


def _fill_gaps(gaps: list[list[int]], sizes: Sequence[int]) -> list[Slot] | None:
    placed: dict[int, Slot] = {}
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number]):
        size = sizes[number]
        gap = next((gap for gap in gaps if gap[2] - gap[1] >= size), None)
        if gap is None:
            return None
        placed[number] = Slot(gap[0], gap[1], size)
        gap[1] += size
    return [placed[number] for number in range(len(sizes))]


DEFAULT_REGISTERS = RegisterSet.uniform(4, 8 << 20)
# A GPU pays for kernel launches on every chunk, so it gets larger registers and fewer chunks. Its
# worker pins the same amount of host memory as well.
DEFAULT_GPU_REGISTERS = RegisterSet.uniform(4, 64 << 20)


def registers_for(device: str, declared: RegisterSet | None = None) -> RegisterSet:
    """Return the declared registers, or the default for a device named `cpu:N` or `cuda:N`."""
    if declared is not None:
        return declared
    return DEFAULT_GPU_REGISTERS if device.startswith("cuda") else DEFAULT_REGISTERS
