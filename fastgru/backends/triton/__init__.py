"""The GRU scan and the loss as Triton kernels."""
