"""Prints kernels as Gluon, for Hopper."""
