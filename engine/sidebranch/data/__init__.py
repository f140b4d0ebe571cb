"""Reads datasets, in several file formats and field layouts. Nothing here knows of models, or imports torch."""
