"""The `torch` backend: PyTorch's own operations, for whatever no kernel serves."""
