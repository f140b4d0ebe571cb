"""Compares final answers mathematically with the Math-Verify library, for the `math` reward and for majority voting."""
