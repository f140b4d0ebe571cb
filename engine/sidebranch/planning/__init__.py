"""The token tree, the prefix cache and the schedulers, which turn requests into step plans without torch."""
