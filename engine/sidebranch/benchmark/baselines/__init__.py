"""A peer is another library that computes the same scores. We check our scores and our speed against it."""
