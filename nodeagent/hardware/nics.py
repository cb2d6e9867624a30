"""Finds the RDMA NIC that is nearest to each GPU, from the PCI tree in sysfs.

It considers the ports that NCCL would: those that are active, and that the operator's settings
allow.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


class Nic(NamedTuple):
    """What the planner counts as one NIC. It is several cards if a GPU has them all to itself."""

    ports: tuple[str, ...]  # as NCCL names them, such as "mlx5_0:1"
    bandwidth: float
    gpus: tuple[str, ...]  # the UUIDs of the GPUs that use it


class _PciPlace(NamedTuple):
    bridges: tuple[str, ...]  # from the root down
    slot: str  # the address without its function, which the ports of one card share
    numa_node: str


class _Port(NamedTuple):
    name: str
    bandwidth: float


def find_nics(gpus: Mapping[str, str]) -> list[Nic]:
    """The NICs that GPUs use, in the order of the GPUs. `gpus` maps UUIDs to PCI addresses."""
    cards: dict[_PciPlace, list[_Port]] = {}
    for place, port in _usable_ports():
        cards.setdefault(place, []).append(port)
    if not cards:
        return []
    rivals: dict[tuple[_PciPlace, ...], list[str]] = {}
    for uuid, address in gpus.items():
        place = _place_of(ROOT / "sys/bus/pci/devices" / address)
        rivals.setdefault(_best_cards(place, cards), []).append(uuid)
    # GPUs that are equally near the same cards divide them up.
    chosen: dict[str, tuple[_PciPlace, ...]] = {}
    for best, uuids in rivals.items():
        for number, uuid in enumerate(uuids):
            first, stop = (n * len(best) // len(uuids) for n in (number, number + 1))
            chosen[uuid] = best[first : max(stop, first + 1)]
    nics = []
    for places in dict.fromkeys(chosen[uuid] for uuid in gpus):
        ports = [port for place in places for port in cards[place]]
        users = tuple(uuid for uuid in gpus if chosen[uuid] == places)
        nics.append(Nic(tuple(p.name for p in ports), sum(p.bandwidth for p in ports), users))
    return nics


def has_operator_chosen() -> bool:
    """Whether NCCL has been told which NICs to use, or given a topology that corrects sysfs."""
    settings = operator_settings()
    return bool(
        settings.get("NCCL_IB_HCA")
        or settings.get("NCCL_TOPO_FILE")
        or (ROOT / "var/run/nvidia-topologyd/virtualTopology.xml").exists()
    )


def _best_cards(gpu: _PciPlace, cards: Mapping[_PciPlace, list[_Port]]) -> tuple[_PciPlace, ...]:
    def merit(card: _PciPlace) -> tuple[int, bool, float]:
        steps = zip(gpu.bridges, card.bridges, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], steps)))
        return shared, gpu.numa_node == card.numa_node, max(port.bandwidth for port in cards[card])

    best = max(map(merit, cards))
    return tuple(sorted(card for card in cards if merit(card) == best))


def _place_of(device: Path) -> _PciPlace:
    *bridges, own = [part for part in device.resolve().parts if _PCI_ADDRESS.fullmatch(part)] or [
        ""
    ]
    return _PciPlace(tuple(bridges), own.partition(".")[0], _read(device / "numa_node"))


def _usable_ports() -> Iterator[tuple[_PciPlace, _Port]]:
    settings = operator_settings()
    if settings.get("NCCL_IB_DISABLE", "0") not in ("", "0"):
        return
    if settings.get("NCCL_NET", "").lower() == "socket":
        return
    for port in sorted(ROOT.glob("sys/class/infiniband/*/ports/*")):
        device = port.parents[1]
        place = _place_of(device / "device")
        if (
            place.slot  # a software device has none
            and _read(port / "state").endswith(": ACTIVE")
            and _read(port / "link_layer") in ("InfiniBand", "Ethernet")
            and _is_allowed(device.name, port.name, settings.get("NCCL_IB_HCA", ""))
        ):
            rate = re.match(r"[0-9]+(\.[0-9]+)?", _read(port / "rate"))  # "400 Gb/sec (4X NDR)"
            yield (
                place,
                _Port(f"{device.name}:{port.name}", float(rate[0]) * 1e9 / 8 if rate else 0),
            )


def _is_allowed(device: str, port: str, setting: str) -> bool:
    """Reads NCCL_IB_HCA, a list of prefixes with optional ports.

    After "^" it is a list to exclude, and after "=" it has whole names instead of prefixes.
    """
    excludes, setting = setting.startswith("^"), setting.removeprefix("^")
    is_exact, setting = setting.startswith("="), setting.removeprefix("=")
    entries = [entry.split(":") for entry in setting.split(",") if entry]
    is_listed = any(
        (device == name if is_exact else device.startswith(name)) and rest[:1] in ([], [port])
        for name, *rest in entries
    )
    return (is_listed or not entries) != excludes


def operator_settings() -> dict[str, str]:
    """NCCL's settings: from the environment, then the user's file, then the system's."""
    own = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    settings = dict(os.environ)
    for path in (Path(own), ROOT / "etc/nccl.conf"):
        for name, equals, value in (line.partition("=") for line in _read(path).splitlines()):
            if equals:
                settings.setdefault(name, value)
    return settings


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
