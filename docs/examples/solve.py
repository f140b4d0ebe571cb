"""Samples eight solutions to each of a few problems, and prints one JSON record for each problem."""

import json

from transformers import pipeline, set_seed

PROBLEMS = {
    "Ann has 12 apples and eats 5. How many are left?": "7",
    "A box holds 6 eggs. How many eggs are in 4 boxes?": "24",
    "What is half of 18?": "9",
    "Ben reads 15 pages on Monday and 17 on Tuesday. How many pages is that?": "32",
}

set_seed(0)
generate = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")


def with_answer(chat: list[dict[str, str]], working: str) -> str:
    """Only a marked answer counts. So small a model marks none when asked to, so its last line is begun for it."""
    begun = {"role": "assistant", "content": f"{working.strip()}\nThe answer is"}
    [ended] = generate(
        [*chat, begun], do_sample=False, max_new_tokens=8, stop_strings="\n", tokenizer=generate.tokenizer
    )
    return ended["generated_text"][-1]["content"].strip()


for problem, answer in PROBLEMS.items():
    chat = [{"role": "user", "content": problem}]
    samples = generate(chat, do_sample=True, temperature=0.8, max_new_tokens=96, num_return_sequences=8)
    responses = [with_answer(chat, sample["generated_text"][-1]["content"]) for sample in samples]
    print(json.dumps({"prompt": problem, "answer": answer, "responses": responses}))
