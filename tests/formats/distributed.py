"""Saves a distributed checkpoint with torch's own writer, in shards, from one process."""

import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner


class RowsPlanner(dcp.DefaultSavePlanner):
    """Saves each matrix as three shards of rows."""

    def create_local_plan(self):
        items = []
        for item in super().create_local_plan().items:
            whole = item.tensor_data
            if whole is None or len(whole.size) != 2 or not whole.size.numel():
                items.append(item)
                continue
            rows, columns = whole.size
            for start in range(0, rows, step := -(-rows // 3)):
                offsets = torch.Size([start, 0])
                sizes = torch.Size([min(step, rows - start), columns])
                shard = planner.TensorWriteData(
                    metadata.ChunkStorageMetadata(offsets, sizes), whole.properties, whole.size
                )
                index = metadata.MetadataIndex(item.index.fqn, offsets)
                items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, None, shard))
        return planner.SavePlan(items, planner_data=self.mappings)

    def lookup_object(self, index):
        value = self.state_dict[index.fqn]
        if not torch.is_tensor(value) or value.dim() != 2 or not value.numel():
            return value
        return value[index.offset[0] :][: -(-len(value) // 3)]


def save_distributed(state, folder):
    writer = dcp.FileSystemWriter(folder, thread_count=3, sync_files=False)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=writer, planner=RowsPlanner(), no_dist=True)
