"""Runs in vLLM's environment. For each line of token ids that it reads, it writes a line of the head's outputs."""

import json
import os
import sys


def main(folder, dtype, mode, block_size):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to standard output.
    import vllm

    engine = vllm.LLM(
        folder,
        runner="pooling",
        convert="classify",
        dtype=dtype,
        enable_prefix_caching=True,
        block_size=int(block_size),
        enforce_eager=mode == "eager",
    )
    raw = vllm.PoolingParams(use_activation=False)
    for sequences in map(json.loads, sys.stdin):
        if sequences is None:
            reply = engine.reset_prefix_cache()
        else:
            prompts = [{"prompt_token_ids": ids} for ids in sequences]
            reply = [each.outputs.probs for each in engine.classify(prompts, pooling_params=raw, use_tqdm=False)]
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
