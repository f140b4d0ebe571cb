"""Evaluates a reward by its scores on labelled records. Nothing in this package imports torch."""
