import os

import numpy as np

from tensorway.memory.arena import allocate_shared
from tensorway.memory.memfd import shared_buffers

SIZE = 1 << 20


def test_a_small_arrays_pages_go_with_its_last_view_and_its_neighbours_stay():
    def resident():
        return sum(os.fstat(buffer.fd).st_blocks * 512 for buffer in buffers)

    arrays = [allocate_shared(SIZE + 100) for _ in range(3)]
    for array in arrays:
        array[:] = 7
    buffers, view = shared_buffers(), arrays.pop(1)[5:]
    before = resident()
    assert view.min() == 7
    del view
    assert before - resident() >= SIZE - 8192
    assert [array.min() for array in arrays] == [7, 7]


def test_a_version_outlives_the_storage_that_a_tensor_drops(connect, unique):
    import torch

    client, copied = connect("trainer"), np.zeros(SIZE, np.uint8)
    tensor = torch.from_numpy(client.empty(SIZE, "uint8"))
    source = client.attach(unique("source"), {"w": tensor})
    with source.write(1):
        tensor.fill_(7)
    tensor.set_(torch.zeros(SIZE, dtype=torch.uint8))
    client.attach(unique("copy"), {"w": copied}).pull(source.name).wait(60)
    assert copied.min() == 7
