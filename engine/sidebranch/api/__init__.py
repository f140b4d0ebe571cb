"""`load`, the public `Reward`, `advantages`, and the scoring of records."""
