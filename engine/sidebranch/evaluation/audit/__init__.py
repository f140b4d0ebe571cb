"""Tries cheap tricks on a reward, for the `audit` command. Nothing here needs labels or imports torch."""
