"""What each ATen op means in the IR. Importing the modules fills the table."""

from softfuse.frontend.aten import moves, pointwise, products, reductions, rows

__all__ = ["moves", "pointwise", "products", "reductions", "rows"]
