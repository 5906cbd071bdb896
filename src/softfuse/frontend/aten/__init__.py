"""What each ATen op means in the IR. These modules fill the table, with those that they import."""

from softfuse.frontend.aten import assignments, convolution, functions, losses, pooling, products, slice_edits, tails

__all__ = ["assignments", "convolution", "functions", "losses", "pooling", "products", "slice_edits", "tails"]
