"""Helium kernels for Fourier transforms and powers: the portable loops, with steps in assembly."""
