"""Chooses which of the node's devices a rank or a new array belongs to.

`Client.attach` and `Client.empty` call it. GPUs are matched by UUID, because the client and the
agent may number them differently.
"""

from collections.abc import Sequence

from tensorway.client.view import View
from tensorway.core.cluster.topology import Device, Node
from tensorway.core.errors import InputError, listed
from tensorway.memory.cuda import device_uuid


def choose_device(node: Node, asked: object, views: Sequence[View] = ()) -> Device:
    """Return the device that `asked` names, or if that is None, the one that holds `views`."""
    uuid = _gpu_of([view for view in views if view.on_gpu and view.size])
    if asked is None and uuid is not None:
        for device in node.devices:
            if device.uuid == uuid:
                return device
        raise InputError(f"the data is on GPU {uuid}, which node {node.name!r} does not list")
    name = str(asked).removeprefix(f"{node.name}/")
    if asked is None or name in ("cpu", "cuda"):
        # The data does not point to one GPU here, or only a kind was named, so take the first
        # device that fits.
        gpu = name == "cuda" or (asked is None and any(view.on_gpu for view in views))
        fitting = [
            d for d in node.devices if d.is_gpu == gpu and (not gpu or uuid in (None, d.uuid))
        ]
        if not fitting:
            known = listed(device.name for device in node.devices)
            raise InputError(
                f"node {node.name!r} has no {'GPU' if gpu else 'host device'}: {known}"
            )
        return fitting[0]
    device = node.device(name)
    if device.is_gpu and uuid not in (None, device.uuid):
        raise InputError(
            f"the data is on GPU {uuid}, but the agent's {name} is {device.uuid}: leave device out"
        )
    return device


def _gpu_of(views: Sequence[View]) -> str | None:
    uuids = sorted({device_uuid(view.address) for view in views})
    if len(uuids) > 1:
        raise InputError(f"a rank's shards must be on one GPU, and these are on {listed(uuids)}")
    return uuids[0] if uuids else None
