"""Measures a reward model's accuracy on labelled data, for the `eval` command. Nothing here imports torch."""
