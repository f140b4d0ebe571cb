"""Decoders with no native implementation, which run on transformers' layers.

A "hosted" decoder runs those layers over our packed batch, with our attention and KV cache, so it shares prefixes.
An "unshared" decoder is the fallback: plain transformers, one sequence at a time.
"""
