"""Rewrites that keep a program's meaning: derivatives, normal form, online reductions."""
