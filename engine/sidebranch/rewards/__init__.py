"""The rewards, with a module for each `kind` that a recipe can name, such as scalar, judge or sum.

A reward tokenises its input, submits requests to the engine, and turns the model's outputs into scores.
"""
