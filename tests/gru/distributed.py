"""Run by torchrun: DDP and both FSDPs must give the gradients of one process."""

import copy
import os

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import fastgru
from tests.oracle import assert_close


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.dense = nn.GRU(3, 6, 2, bidirectional=True), nn.Linear(12, 4)

    def forward(self, x):
        return self.dense(self.gru(x)[0]).square().mean()


def main():
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    stock, x = Model(), torch.randn(5, 4, 3)
    ddp, first, second = (fastgru.convert(copy.deepcopy(stock)) for _ in range(3))
    stock.double()(x.double()).backward()
    expected = [weight.grad for weight in stock.parameters()]

    mesh = init_device_mesh("cpu", (2,))
    fully_shard(second.gru, mesh=mesh)
    fully_shard(second, mesh=mesh)
    first = FullyShardedDataParallel(first, device_id=torch.device("cpu"), use_orig_params=True)
    models = (nn.parallel.DistributedDataParallel(ddp), first, second)
    with fastgru.backend("cpu"):
        for model in models * 2:
            model.zero_grad()
            model(x.chunk(2, 1)[distributed.get_rank()]).backward()

    assert_close([weight.grad for weight in ddp.parameters()], expected)
    assert_close([weight.grad.full_tensor() for weight in second.parameters()], expected)
    with FullyShardedDataParallel.summon_full_params(first, with_grads=True):
        assert_close([weight.grad for weight in first.parameters()], expected)
    print("gradients agree", flush=True)
    distributed.barrier()
    os._exit(0)  # FSDP keeps the group's threads alive, and they can abort a normal exit


if __name__ == "__main__":
    main()
