"""Builds, caches and launches kernels, and joins them to autograd."""
