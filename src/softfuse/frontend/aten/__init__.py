"""What each ATen op means in the IR. Importing the modules fills the table."""

from softfuse.frontend.aten import convolution, lookups, moves, pointwise, products, reductions, rows

__all__ = ["convolution", "lookups", "moves", "pointwise", "products", "reductions", "rows"]
