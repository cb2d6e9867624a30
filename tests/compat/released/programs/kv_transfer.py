import numpy as np

import tensorway as tw

with open("cluster.yaml", "w") as file:
    file.write("nodes: {prefill: {devices: [cpu:0]}, decode: {devices: [cpu:0]}}")
cluster = tw.LocalCluster("cluster.yaml")
client, decoder = tw.connect(cluster.socket("prefill")), tw.connect(cluster.socket("decode"))

# prefill: one rank, with 16 pages of 2 heads
computed = client.empty((2, 16, 2, 64), "float16")
computed[...] = np.random.rand(*computed.shape)
shards = {f"layer.{n}": tw.Shard(computed[n], dims=("page", "head", "dim")) for n in range(2)}
prefill = client.attach("prefill", shards, versioned=False)

# decode: two ranks, with a head each and 8 pages
pools, ranks = [decoder.empty((2, 1, 8, 64), "float16") for _ in range(2)], []
for rank, pool in enumerate(pools):
    place = {"shape": (2, 8, 64), "offset": (rank, 0, 0), "dims": ("head", "page", "dim")}
    shards = {f"layer.{n}": tw.Shard(pool[n], **place) for n in range(2)}
    ranks.append(decoder.attach("decode", shards, rank=rank, world_size=2, versioned=False))

src, dst = client.tensors("prefill"), client.tensors("decode")
client.copy(src.select(page=[3, 9]), dst.select(page=[0, 1])).wait(timeout=5)
assert np.array_equal(pools[1][:, 0, 1], computed[:, 9, 1])

copy = client.copy(
    src.select("layer.1", page=[5]), dst.select(page=[7]), tag="request-4/1", when_ready=True
)
computed[1, 5] = 1.0
prefill.ready("request-4/1")  # in each prefill rank; it does not wait

for rank in ranks:
    rank.arrival("request-4/1").wait(timeout=5)  # in each decode rank
assert pools[0][1, 0, 7].min() == 1.0

copy = client.copy(src.select(page=[2]), dst.select(page=[4]), tag="late", when_ready=True)
try:
    copy.wait(timeout=0.1)
except tw.WaitTimeoutError as error:
    assert "rank 0 of prefill has not said 'late' is ready" in str(error)
    copy.cancel()
while not copy.done():  # `cancel` waits half a second at most; a fault can take the deadline
    pass

client.close()
decoder.close()
cluster.close()
