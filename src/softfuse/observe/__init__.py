"""Ways to see what the compiler did."""
