"""Regions whose tensors are sharded over a device mesh."""
