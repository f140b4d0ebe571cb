"""Runs in vLLM's environment. For each line of JSON arguments that it reads, it writes a line of results."""

import json
import os
import sys


def classify(engine, sequences):
    from vllm import PoolingParams

    raw = PoolingParams(use_activation=False)
    return [each.outputs.probs for each in engine.classify(as_prompts(sequences), pooling_params=raw, use_tqdm=False)]


def log_probs(engine, sequences, starts, top_k):
    """Asks as trainers' clients do. It also spares vLLM each token's text and objects, which its server makes."""
    from vllm import SamplingParams

    asked = SamplingParams(max_tokens=1, prompt_logprobs=top_k, detokenize=False, flat_logprobs=True)
    outputs = engine.generate(as_prompts(sequences), asked, use_tqdm=False)
    reply = {"values": [], "top_ids": [], "top_values": []}
    for ids, start, output in zip(sequences, starts, outputs, strict=True):
        rows = output.prompt_logprobs
        for first, stop in zip(rows.start_indices[start:], rows.end_indices[start:], strict=True):
            # Each row has the actual token, and then the top k.
            reply["values"].append(rows.logprobs[first])
            reply["top_ids"].append(rows.token_ids[first + 1 : stop])
            reply["top_values"].append(rows.logprobs[first + 1 : stop])
        assert [rows.token_ids[first] for first in rows.start_indices[start:]] == ids[start:]
    return reply


def as_prompts(sequences):
    return [{"prompt_token_ids": ids} for ids in sequences]


TASKS = {
    "classify": (classify, {"runner": "pooling", "convert": "classify"}),
    "log_probs": (log_probs, {"max_logprobs": 100}),
}


def main(folder, dtype, task, mode, block_size):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output.
    import vllm

    answer, options = TASKS[task]
    engine = vllm.LLM(
        folder,
        dtype=dtype,
        enable_prefix_caching=True,
        block_size=int(block_size),
        enforce_eager=mode == "eager",
        **options,
    )
    for arguments in map(json.loads, sys.stdin):
        reply = engine.reset_prefix_cache() if arguments is None else answer(engine, **arguments)
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
