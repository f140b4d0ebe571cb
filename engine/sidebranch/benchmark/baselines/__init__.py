"""Baselines compute a reward's scores on plain transformers, to check our scores and our speed against."""
