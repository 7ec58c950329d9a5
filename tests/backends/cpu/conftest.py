import pytest
import torch

from fastgru._torch import thread_pool
from fastgru.backends import cpu


@pytest.fixture(params=cpu.extension.instruction_sets())
def instruction_set(request):
    cpu.extension.use_instruction_set(request.param)
    yield request.param
    cpu.extension.use_instruction_set(cpu.extension.instruction_sets()[0])


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    cpu.extension.use_thread_pool(thread_pool(), True)  # however busy the machine is
    yield request.param
    cpu.extension.use_thread_pool(thread_pool(), False)
    torch.set_num_threads(before)


@pytest.fixture(params=["dot products", "no dot products"])
def dot_products(request):
    cpu.extension.use_dot_products(request.param == "dot products")
    yield
    cpu.extension.use_dot_products(True)
