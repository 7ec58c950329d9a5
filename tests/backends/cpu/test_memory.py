"""The kernels keep little memory, and leave the rest of the process's heap alone."""

import pytest

from tests.backends.cpu.test_threads import linux_only, run_python

pytestmark = linux_only
RESIDENT = """
import ctypes, threading
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
"""
# glibc then returns large results to the system when they are freed, so what stays is ours.
NO_KEPT_RESULTS = {"MALLOC_MMAP_THRESHOLD_": str(1 << 20)}


@pytest.mark.parametrize("threads", ["1", "2"])
def test_idle_threads_keep_little_memory(threads):
    code = """
module, x = fastgru.GRU(64, 64), torch.randn(200, 400, 64)
module(x[:2])[0].sum().backward()
before = resident()
def train_and_idle(trained):
    try:
        module(x)[0].sum().backward()
    except BaseException:
        os._exit(1)
    trained.set()
    threading.Event().wait()
for _ in range(8):
    trained = threading.Event()
    threading.Thread(target=train_and_idle, args=[trained], daemon=True).start()
    trained.wait()
print(resident() - before)
"""
    assert int(run_python(RESIDENT + code, OMP_NUM_THREADS=threads, **NO_KEPT_RESULTS)) < 300e6


def test_a_live_graph_does_not_hold_the_working_memory_of_a_larger_call():
    code = """
module, graphs = fastgru.GRU(1, 32, 2), []
def alternate():
    with torch.no_grad():
        module(torch.zeros(1000, 500, 1))  # 64 MB pass between its layers
    graphs.append(module(torch.zeros(80, 100, 1))[1])  # it saves 11 MB
alternate()
before = resident()
for _ in range(3):
    alternate()
print((resident() - before) // 3)
"""
    assert int(run_python(RESIDENT + code, **NO_KEPT_RESULTS)) < 20e6


def test_a_call_on_a_new_thread_does_not_trim_the_heap():
    code = """
module, x = fastgru.GRU(1, 32).requires_grad_(False), torch.zeros(1000, 100, 1)
module(x[:2])
blocks = [bytearray(b"x") * 50_000 for _ in range(4000)]
del blocks[::2]  # leaves 100 MB of holes, which trimming would give back
before, thread = resident(), threading.Thread(target=module, args=[x])
thread.start()
thread.join()
print(before - resident())
"""
    assert int(run_python(RESIDENT + code)) < 20e6
