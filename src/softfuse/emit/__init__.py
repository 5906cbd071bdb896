"""Printers from the tile IR to source text."""
