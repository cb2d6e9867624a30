import copy

import torch

import tensorway as tw

with open("cluster.yaml", "w") as file:
    file.write("nodes: {trainer: {devices: [cpu:0]}, serve: {devices: [cpu:0]}}")
cluster = tw.LocalCluster("cluster.yaml")
trainer, server = tw.connect(cluster.socket("trainer")), tw.connect(cluster.socket("serve"))

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
engine, inputs = copy.deepcopy(model), torch.ones(8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

# each trainer rank
policy = trainer.attach("policy", model)
model(inputs).sum().backward()
with policy.write(version=1):
    optimizer.step()

# each inference rank
weights = server.attach("replica-0", engine)
weights.pull("policy", version=1).wait(timeout=60)
with weights.read() as version:
    assert version == 1 and torch.equal(engine(inputs), model(inputs))

pending = weights.pull("policy", version=2)
with policy.write(version=2):
    optimizer.step()
with weights.read() as version:  # waits for the pull
    assert version == 2 and pending.done()

second = server.attach("replica-1", copy.deepcopy(engine))
with policy.write(version=3):
    optimizer.step()
result = trainer.copy("policy", ["replica-0", "replica-1"], version=3).wait(timeout=60)
assert result.destinations == {"replica-0": None, "replica-1": None}  # an error for each, or None

policy.close()
late = server.attach("replica-2", copy.deepcopy(engine))
assert late.pull("policy").wait(timeout=60).version == 3

ahead = trainer.attach("async-policy", model, snapshots=2, snapshot_dtype=torch.bfloat16)
for step in range(1, 6):
    with ahead.write(version=step):
        optimizer.step()
assert weights.pull("async-policy", min_version=4).wait(timeout=60).version == 5

policy = trainer.attach("policy", model)
with policy.write(version=10):
    optimizer.step()
half = copy.deepcopy(engine).to(torch.bfloat16)
server.attach("half", half).pull("policy").wait(timeout=60)
assert torch.equal(half[0].weight, model[0].weight.to(torch.bfloat16))

packed = {}
weights.pull(
    "policy",
    tensors=["1.*"],
    after=lambda: packed.update(head=engine[1].weight.detach().T.contiguous()),
).wait(timeout=60)
assert torch.equal(packed["head"], model[1].weight.T)

policy.suspend()
saved, storage = model[0].weight.detach().clone(), model[0].weight.untyped_storage()
storage.resize_(0)

storage.resize_(saved.nbytes)
model[0].weight.detach().copy_(saved)
policy.resume()
assert late.pull("policy").wait(timeout=60).version == 10

from tensorway.adapters import fused_qkv, padded, rename

trained = {"model.q": torch.rand(8, 4), "model.k": torch.rand(2, 4), "model.v": torch.rand(2, 4)}
trained["model.embed"] = torch.rand(5, 4)
with trainer.attach("tiny", rename(trained, {r"^model\.": ""})).write(version=1):
    pass

pulls = []
for rank in range(2):
    qkv, embed = torch.zeros(8, 4), torch.zeros(4, 4)
    shards = fused_qkv(qkv, ["q", "k", "v"], heads=4, kv_heads=1, rank=rank, world_size=2)
    shards["embed"] = padded(embed, 5, rank=rank)
    pulls.append(server.attach("tiny-engine", shards, rank=rank, world_size=2).pull("tiny"))
pulls[1].wait(timeout=60)
assert torch.equal(qkv, torch.cat([trained["model.q"][4:], trained["model.k"], trained["model.v"]]))
assert torch.equal(embed[:1], trained["model.embed"][4:])

trainer.close()
server.close()
cluster.close()
