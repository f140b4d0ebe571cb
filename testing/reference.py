"""The right answers: transformers on each sequence alone. Nothing here uses sidebranch."""

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer


def _attention(folder):
    """Returns the option that keeps Gemma's soft cap, which some versions' fused attention drops."""
    return {"attn_implementation": "eager"} if AutoConfig.from_pretrained(folder).model_type == "gemma2" else {}


def _chat(value, role):
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def chat_ids(tokenizer, prompt, response=None):
    chat = _chat(prompt, "user") + ([] if response is None else _chat(response, "assistant"))
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=response is None)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@torch.no_grad()
def head_values(folder, sequences, dtype=torch.float32):
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype, **_attention(folder))
    return np.array([model(torch.tensor([ids])).logits[0, 0].item() for ids in sequences])


def scalar_scores(folder, prompts, responses, dtype=torch.float32):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return head_values(folder, [chat_ids(tokenizer, *pair) for pair in zip(prompts, responses, strict=True)], dtype)


@torch.no_grad()
def log_probs(folder, sequences):
    """Returns, for each sequence, the log-probability of every token but the first."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **_attention(folder))
    rows = (model(torch.tensor([ids])).logits[0, :-1].double().log_softmax(-1) for ids in sequences)
    return [row[range(len(row)), ids[1:]].numpy() for row, ids in zip(rows, sequences, strict=True)]


@torch.no_grad()
def distributions(model, ids, temperature=1.0):
    """Returns the log-probability of the whole vocabulary after each token: [length, vocabulary]."""
    return (model(torch.tensor([list(ids)])).logits[0].double() / temperature).log_softmax(-1).numpy()


def assert_log_probs(found, model, prompt, response, top_k=0, temperature=1.0):
    """Checks one result of `log_probs`. An id may differ from transformers' only where the two tokens are tied."""
    rows = distributions(model, [*prompt, *response], temperature)[len(prompt) - 1 : -1]
    np.testing.assert_allclose(found.values, rows[range(len(rows)), list(response)], atol=1e-4)
    np.testing.assert_allclose(found.top_values, -np.sort(-rows)[:, :top_k], atol=1e-4)
    np.testing.assert_allclose(np.take_along_axis(rows, found.top_ids, 1), found.top_values, atol=1e-4)
    assert all(len(set(ids)) == top_k for ids in found.top_ids.tolist())


def response_log_probs(folder, tokenizer, prompts, responses):
    sequences = [chat_ids(tokenizer, *pair) for pair in zip(prompts, responses, strict=True)]
    spans = []
    for prompt, ids, values in zip(prompts, sequences, log_probs(folder, sequences), strict=True):
        opening = chat_ids(tokenizer, prompt)
        start = max(n for n in range(len(opening) + 1) if ids[:n] == opening[:n])
        spans.append(values[start - 1 :])
    return spans


def language_model(folder, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **_attention(folder))
    if adapter is None:
        return model
    import peft

    return peft.PeftModel.from_pretrained(model, adapter)


@torch.no_grad()
def greedy(model, ids, **options):
    """Returns the given and the generated tokens."""
    given = torch.tensor([ids])
    return model.generate(input_ids=given, attention_mask=torch.ones_like(given), do_sample=False, **options)[
        0
    ].tolist()


@torch.no_grad()
def last_token_values(base, folder, sequences):
    """Applies the head in `folder`, linear or CLoud's, to the language model in `base`."""
    model = language_model(base).model
    head = load_file(folder / "model.safetensors")
    hidden = torch.stack([model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in sequences])
    if "score.weight" in head:
        return F.linear(hidden, head["score.weight"])[:, 0].numpy()
    hidden = F.linear(hidden, head["reward_head.dense.weight"], head["reward_head.dense.bias"]).tanh()
    return F.linear(hidden, head["reward_head.out_proj.weight"], head["reward_head.out_proj.bias"])[:, 0].numpy()


def adjusted_cosines(model, texts, references, baseline=(), **options):
    """Returns each text's cosine with its reference, less that with the baseline, by sentence-transformers."""
    from sentence_transformers import SentenceTransformer

    embedder = SentenceTransformer(str(model), device="cpu", model_kwargs={"dtype": torch.float32})
    units = embedder.encode([*texts, *references, *baseline], normalize_embeddings=True, **options).astype(np.float64)
    text_units, reference_units, rest = np.split(units, [len(texts), 2 * len(texts)])
    to_baseline = text_units @ rest.sum(0) / np.linalg.norm(rest.sum(0)) if baseline else 0
    return (text_units * reference_units).sum(1) - to_baseline


def assert_counts_fit(counts, expected):
    """Applies Pearson's test at four standard deviations, with the rare outcomes pooled."""
    rare = expected < 10
    counts, expected = (np.append(values[~rare], values[rare].sum()) for values in (counts, expected))
    freedom = np.count_nonzero(expected) - 1
    assert freedom >= 3
    assert ((counts - expected)[expected > 0] ** 2 / expected[expected > 0]).sum() < freedom + 4 * (2 * freedom) ** 0.5


def distinct_tokens(sequences):
    root = {}
    count = 0
    for ids in sequences:
        node = root
        for token in ids:
            count += token not in node
            node = node.setdefault(token, {})
    return count


def verdicts(folder, sequences, choices):
    """Runs each sequence once for each choice, and returns the mean value under the normalised probabilities."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    spellings = [tokenizer.encode(str(text), add_special_tokens=False) for text in choices]
    rows = iter(log_probs(folder, [[*ids, *tokens] for ids in sequences for tokens in spellings]))
    table = torch.tensor([[next(rows)[-len(tokens) :].sum() for tokens in spellings] for _ in sequences])
    return (table.softmax(1) @ torch.tensor(list(choices.values()), dtype=table.dtype)).numpy()
