"""Operators with no integer form, which only ExecuTorch's float kernels can run."""
