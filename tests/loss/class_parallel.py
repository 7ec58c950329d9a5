"""Run by torchrun: the losses on logits whose classes are spread over two processes."""

import math
import os

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn import functional as F

import fastgru
from tests.oracle import assert_close, stock_loss


def main():
    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    hidden, weight = torch.randn(3, 4, 5), torch.randn(10, 5)
    target, lengths = torch.randint(10, (3, 4)), [4, 2, 0]
    target[0, 1], each = -100, torch.rand(10)

    def check(ours, stock, tensors, placements):
        exact = [tensor.double().nan_to_num().requires_grad_() for tensor in tensors]
        pairs = zip(tensors, placements, strict=True)
        spread = [distribute_tensor(t, mesh, [where]).requires_grad_() for t, where in pairs]
        for reduction, weights in (("mean", None), ("mean", each), ("sum", None), ("none", None)):
            options = {"lengths": lengths, "reduction": reduction, "class_weight": weights}
            for classes in (target, distribute_tensor(target, mesh)):
                with loss_parallel():
                    loss = ours(*spread, classes, **options)
                    found = [loss, *torch.autograd.grad(loss.sum(), spread)]
                loss = stock_loss(stock(*exact), target, **options)
                expected = [loss, *torch.autograd.grad(loss.sum(), exact)]
                assert_close([tensor.full_tensor() for tensor in found], expected)

    hidden[1, 3] = math.nan
    check(fastgru.masked_cross_entropy, torch.clone, [F.linear(hidden, weight)], [Shard(2)])
    check(fastgru.linear_cross_entropy, F.linear, [hidden, weight], [Replicate(), Shard(0)])
    print("losses agree", flush=True)
    distributed.barrier()
    os._exit(0)  # the group's threads can abort a normal exit


if __name__ == "__main__":
    main()
