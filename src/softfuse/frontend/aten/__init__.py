"""What each ATen op means in the IR. Importing the modules fills the table."""

from softfuse.frontend.aten import convolution, moves, pointwise, products, reductions, rows

__all__ = ["convolution", "moves", "pointwise", "products", "reductions", "rows"]
