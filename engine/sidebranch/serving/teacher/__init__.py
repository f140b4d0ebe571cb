"""Serves an implicit reward's log-probability of each token, as a teacher for distillation."""
