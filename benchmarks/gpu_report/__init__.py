"""Correctness and speed on a GPU, from a bare checkout: `python -m benchmarks.gpu_report`."""
