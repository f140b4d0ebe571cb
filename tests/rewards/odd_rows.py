"""Tiny rewards of every kind, and the rows that each of them cannot score."""

import math

from testing import tiny

LONG = "stone " * 700
GOOD = ["<think>hm</think><answer>4</answer>", "yes", "a blue light", "<answer>5</answer> no", "seven\n\nstone"]
COLUMNS = {"answer": "4", "explanation": "river stone", "rubric": "It is blue."}
ODD_RESPONSES = {
    "too long": LONG,
    "not text": None,
    "an image": [{"role": "assistant", "content": [{"type": "image"}]}],
    "a user's turn": [{"role": "user", "content": "a"}],
    "too large to send": "a" * (1 << 20),
}
ODD_DATA = {
    "a prompt that cannot fit": {"prompt": LONG},
    "no values": dict.fromkeys(COLUMNS),
    "blank values": dict.fromkeys(COLUMNS, " "),
    "values of the wrong type": {name: {"a": 1} for name in COLUMNS},
    "damaged tools": {"tools": '[{"type": '},
}
KINDS = [
    *("scalar", "implicit", "implicit alone", "structural", "structural judge", "critique", "judge", "compare"),
    *("compare with a column", "process", "semantic", "answer", "math", "structure", "reasoning", "function", "sum"),
]


def shortness(completions, **_):
    return [math.nan if len(text) > 1000 else -len(text) / 7 for text in completions]


def recipe_of(kind, checkpoint, embedder, process_model):
    lm, both = checkpoint(head=False, **tiny.STOPS), checkpoint(tie_word_embeddings=True, **tiny.STOPS)
    limited = {"max_length": 400, "dtype": "float32"}
    judge = {"model": lm, "min_mass": 0, **limited}
    branches = {"branches": ["a"], "branch": {"a": {"instruction": "why"}}, "max_new_tokens": 2}
    recipes = {
        "scalar": {"kind": "scalar", "model": checkpoint(), **limited},
        "implicit": {"kind": "implicit", "model": lm, "reference": checkpoint(head=False, seed=1), **limited},
        "implicit alone": {"kind": "implicit", "model": lm, "reference": "none", **limited},
        "structural": {"kind": "structural", "model": both, "generator": both, "trained": True, **branches, **limited},
        "structural judge": {"kind": "structural", "reader": "judge", **branches, **judge},
        "critique": {"kind": "critique", "model": both, "max_new_tokens": 2, "instruction": "why", **limited},
        "judge": {"kind": "judge", "column": "rubric", "criteria": {"bad": {"text": "Bad.", "points": -2}}, **judge},
        "compare": {"kind": "compare", **judge},
        "compare with a column": {"kind": "compare", "column": "explanation", **judge},
        "process": {"kind": "process", "model": process_model, "layout": "trl", **limited},
        "semantic": {"kind": "semantic", "model": embedder, "overflow": "error", "dtype": "float32"},
        "structure": {"kind": "structure", "tags": ["answer"]},
        "function": {"kind": "function", "function": shortness},
    }
    parts = {"a": recipes["scalar"], "b": recipes["implicit"] | {"weight": -0.5}, "c": {"kind": "answer"}}
    return (recipes | {"sum": {"kind": "sum", "part": parts}}).get(kind, {"kind": kind})
