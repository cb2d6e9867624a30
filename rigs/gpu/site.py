"""Real daemons with GPUs, and a client process in which a test's body runs."""

import contextlib

import tensorway as tw
from rigs.chaos.processes import workers_of
from rigs.commands import eventually
from rigs.gpu.remote import Remote
from tensorway.core.deadlines import DEFAULT_DEADLINE


class Site:
    """The client numbers the GPUs in reverse. The doubles' faults are files in `folder`."""

    def __init__(self, folder, machine, cluster, deadline):
        self.folder = folder
        (folder / "cluster.yaml").write_text(cluster)
        environment = machine.environment | {"TENSORWAY_DOUBLE_FAULTS": str(folder)}
        # A real NCCL takes seconds over its first communicator, and holds the driver meanwhile.
        deadline = DEFAULT_DEADLINE if machine.is_real else deadline
        self.cluster = tw.LocalCluster(
            folder / "cluster.yaml", deadline=deadline, data_dir=folder, env=environment
        )
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(reversed(machine.uuids))}
        self.client = Remote(machine.environment | visible)

    def run(self, body, *arguments):
        """Calls `body` with a `Client` for each node, in the cluster file's order."""
        sockets = [self.cluster.socket(node) for node in self.cluster.nodes]
        return self.client.call(_connected, body, sockets, arguments)

    def workers(self, node):
        workers = eventually(lambda: workers_of(self.cluster.process(node).pid))
        return [each.pid for each in workers]

    def close(self):
        self.client.close()
        self.cluster.close()


def _connected(body, sockets, arguments):
    with contextlib.ExitStack() as stack:
        return body(*(stack.enter_context(tw.connect(each)) for each in sockets), *arguments)
