"""Random operators with awkward sizes and extreme values, for testing kernels."""
