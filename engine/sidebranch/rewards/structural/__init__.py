"""The structural reward: a language model writes short analyses of a response, and a reward model reads them with it.

Each analysis, such as a fact check, is called a "side branch".
"""
