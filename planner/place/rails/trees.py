"""Turns a tree of nodes and its two rails into a tree of devices."""

from functools import cache

from tensorway.planner.model.network import Hop, Tree
from tensorway.planner.place.devices import NONE, ROOT, DeviceTree, Placer, Vertex, graft
from tensorway.planner.place.rails.gpus import Rails


def without_root(tree: Tree) -> Tree:
    """Replace the root's port by NONE, so that trees which differ only in their root are equal."""
    return tuple(Hop(NONE, hop.receiver) if hop.sender == tree[0].sender else hop for hop in tree)


class RailTrees:
    def __init__(self, rails: Rails, placer: Placer) -> None:
        self._rails = rails
        self._placer = placer
        self._inside = cache(self._find_inside)

    def build(self, shape: Tree, rank_group: int, entry: int, onward: int) -> DeviceTree:
        """Return the tree of devices for a tree of nodes that `without_root` has made.

        The source first feeds a relay on the entry rail, whose device each flow fills in.
        """
        node_of, gpu = self._rails.network.node_of, self._rails.gpu
        sinks = self._placer.members(rank_group)
        senders = [NONE if hop.sender == NONE else node_of[hop.sender] for hop in shape]
        device_tree = [ROOT, Vertex(0, NONE, depth=1)]
        exits = {NONE: (1, entry)}  # for each node, the vertex that sends and its rail
        passing_on = set(senders)
        for hop, sending_node in zip(shape, senders, strict=True):
            (parent, arriving), node = exits[sending_node], node_of[hop.receiver]
            if node in sinks:
                leaving = onward if node in passing_on else arriving
                inside, sender = self._inside(rank_group, gpu(node, arriving), gpu(node, leaving))
            else:
                leaving, inside, sender = arriving, [Vertex(NONE, gpu(node, arriving))], 0
            exits[node] = (len(device_tree) + sender, leaving)
            graft(device_tree, parent, hop, inside)
        return device_tree

    def _find_inside(self, rank_group: int, receiver: int, sender: int) -> tuple[DeviceTree, int]:
        """Return a tree from the GPU `receiver` to its node's sinks, and the vertex on `sender`."""
        inside = self._placer.tree_from(receiver, rank_group)
        if all(vertex.device != sender for vertex in inside):
            inside.append(Vertex(0, sender, depth=1))
        return inside, [vertex.device for vertex in inside].index(sender)
