"""The models' forward passes over one step, whose sequences are packed into a flat batch with one row per token.

`layers/` holds the layers that families share, and `families/` has one file for each family, which puts them together.
Nothing here opens a file or schedules a step: a model is given a config, and a function that returns a tensor by name.
"""
