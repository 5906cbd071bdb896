"""Prints kernels as C++."""
