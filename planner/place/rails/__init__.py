"""Places flows between GPUs on rails, so that every NIC is used and each GPU has few peers.

A **rail** is one GPU of every node, with its NIC: rail 0 is the first GPU of each node, and so on.
A flow is regrouped inside its source's node onto an **entry** rail, and reaches its first
destination nodes on that. They pass it on along an **onward** rail, which is usually the rail of
its sinks. A GPU on the rail that does not need the bytes is a relay, and so lends its NIC.

`builder` calls `assign.assign_rails`, and then builds the trees of devices with `trees`.
"""
