"""What transformers answers to a request of /v1/systemone, given the messages that the docs show."""

import json
from string import ascii_uppercase

import numpy as np
from transformers import AutoTokenizer

from testing import reference

FORMS = {"noul": "Yes or No", "choice": "the label of one option", "score": "the number of one level"}


def labels_of(question):
    """Returns the spellings of each option's label."""
    if question["type"] == "noul":
        return [["Yes", "yes"], ["No", "no"]]
    count = len(question["criteria"])
    if question["type"] == "score":
        return [[str(level)] for level in range(count)]
    return [[ascii_uppercase[at // 26] * (count > 26) + ascii_uppercase[at % 26]] for at in range(count)]


def chat_of(body, question):
    state = body["state"] if isinstance(body["state"], str) else json.dumps(body["state"], ensure_ascii=False)
    options = question.get("criteria") or {}
    if question["type"] == "noul":
        options = [options.get("true"), options.get("false")]
    elif question["type"] == "choice":
        options = [f"{name} - {meaning}" if meaning else name for name, meaning in options.items()]
    lines = [f"{labels[0]}: {text}\n" for labels, text in zip(labels_of(question), options, strict=True) if text]
    text = (
        f"<state>\n{state}\n</state>\n\nAnswer the question about the state with only {FORMS[question['type']]}.\n"
        f"{''.join(lines)}\n<question>\n{question.get('instructions', '')}"
    )
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    return [*system, {"role": "user", "content": text}]


def sequences_of(tokenizer, body):
    return [reference.chat_ids(tokenizer, chat_of(body, question)) for question in body["questions"].values()]


def option_masses(folder, body):
    """Returns, by question, each option's probability out of the whole vocabulary. Each label is run alone."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    masses = {}
    for (name, question), ids in zip(body["questions"].items(), sequences_of(tokenizer, body), strict=True):
        labels = labels_of(question)
        spellings = [tokenizer.encode(text, add_special_tokens=False) for own in labels for text in own]
        rows = reference.log_probs(folder, [ids + tokens for tokens in spellings])
        masses[name] = np.exp([row[len(ids) - 1 :].sum() for row in rows]).reshape(len(labels), -1).sum(1)
    return masses
