"""What `tensorway status` shows, ready for JSON, and what `Client.describe` gives."""

import time
from dataclasses import replace
from typing import Any

from tensorway.coordinator.planning.planning import Planning
from tensorway.coordinator.registry.nodes import Nodes
from tensorway.coordinator.registry.sets import SetRecord, Sets
from tensorway.coordinator.registry.transfers import Transfer, Transfers
from tensorway.core.cluster.topology import Node
from tensorway.core.release import RELEASE, Release
from tensorway.core.tensors.layout import RankLayout
from tensorway.protos.convert.layouts import encode_rank_layout
from tensorway.protos.requests_pb2 import Summary

Json = dict[str, Any]


def describe_cluster(nodes: Nodes, sets: Sets, transfers: Transfers, planning: Planning) -> Json:
    described = [_node(each.node, each.release, "ready") for each in nodes.ready.values()]
    described += [_node(node, release, "lost") for node, release in nodes.lost.values()]
    return {
        "coordinator": {"release": RELEASE},
        "nodes": sorted(described, key=lambda node: node["name"]),
        "slow_links": [
            {"link": str(link), **link._asdict(), "speed": slow.speed, "declared": slow.declared}
            for link, slow in sorted(nodes.link_speeds.slow.items())
        ],
        "sets": [_set(record) for _, record in sorted(sets.attached.items())],
        "transfers": [_transfer(each) for each in (*transfers.history, *transfers.live)],
        "plan_cache": {"hits": planning.hits, "misses": planning.misses},
    }


def summarize_set(record: SetRecord, known_digest: bytes) -> Summary:
    summary = Summary(
        world_size=record.world_size,
        versions=sorted(version.number for version in record.held),
        epoch=next((version.epoch for version in record.held), record.epoch),
        digest=record.structure.digest,
    )
    if summary.digest != known_digest:
        tensors = {name: each for name, each in record.layout.tensors.items() if not each.is_scales}
        unplaced = {holding: replace(holding, boxes=()) for holding in set(tensors.values())}
        layout = RankLayout.of({name: unplaced[holding] for name, holding in tensors.items()})
        summary.tensors.CopyFrom(encode_rank_layout(layout))
    return summary


def _node(node: Node, release: Release, state: str) -> Json:
    return {
        "name": node.name,
        "state": state,
        "devices": [{"name": d.name, "registers": list(d.registers.sizes)} for d in node.devices],
        "networks": [member.network for member in node.networks],
        "release": release.number,
        "features": sorted(release.features),
    }


def _set(record: SetRecord) -> Json:
    newest = max(record.held, key=lambda version: version.number, default=None)
    ranks = [rank for _, rank in sorted(record.ranks.items())]
    return {
        "name": record.name,
        "world_size": record.world_size,
        "ranks": len(ranks),
        "devices": [str(rank.device) for rank in ranks],
        "versioned": record.versioned,
        "valid": newest is not None if record.versioned else record.complete,
        "version": newest and newest.number,
        "origin": newest and newest.origin,
        "bytes": sum(rank.layout.nbytes for rank in ranks),
    }


def _transfer(transfer: Transfer) -> Json:
    progress, request = transfer.progress(), transfer.request
    asked = request.version if request.HasField("version") else None
    error = next((each.error for each in transfer.deliveries if each.error), None)
    return {
        "id": transfer.id,
        "source": request.source.set,
        "destinations": [delivery.destination for delivery in transfer.deliveries],
        "state": transfer.state,
        "version": transfer.pinned.number if transfer.pinned else asked,
        "bytes": progress.total,
        "written": progress.written,
        "seconds": transfer.seconds or time.monotonic() - transfer.started,
        "waiting_for": progress.waiting_for,
        "error": error and str(error),
    }
