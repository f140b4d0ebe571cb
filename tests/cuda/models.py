"""The interpreter takes milliseconds for each program, so these models and texts are the smallest that will do."""

SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32}
ONE_LAYER = SMALL | {"num_hidden_layers": 1}
PLAIN = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
JOB = (
    ["the river runs under the blue stone because"] * 3 + ["seven question"] * 2,
    ["yes , the light runs quickly over a stone", "yes , maybe", "no", "the answer ? 42 , because", "blue"],
)
