"""Trains reward models. Our engine generates and scores texts, and transformers' Trainer updates the weights."""
