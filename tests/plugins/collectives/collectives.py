"""A vLLM plugin: two collectives that its CPU build lacks, and that shared experts need."""

import torch


def _all_gatherv(group, tensors, dim=0, sizes=None):
    if not isinstance(tensors, torch.Tensor):
        return [_all_gatherv(group, tensor, dim, sizes) for tensor in tensors]
    parts = [None] * group.world_size
    torch.distributed.all_gather_object(parts, tensors.clone(), group.cpu_group)
    return torch.cat(parts, dim)


def _reduce_scatterv(group, tensor, dim=0, sizes=None):
    total = tensor.to(torch.float32, copy=True)
    torch.distributed.all_reduce(total, group=group.cpu_group)
    return total.split(sizes, dim)[group.rank_in_group].to(tensor.dtype)


def register():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
