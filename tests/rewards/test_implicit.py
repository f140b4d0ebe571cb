import numpy as np
import pytest

import sidebranch
from sidebranch import InputError, ModelError
from testing import reference, tiny

PROMPTS, RESPONSES = tiny.candidates()
PROMPTS += [PROMPTS[0]]
RESPONSES += ["\n the header's line break merges with this one"]


def test_with_a_reference_it_is_the_summed_log_ratio(checkpoint):
    policy, other = checkpoint("qwen3", head=False), checkpoint("llama", head=False, seed=1)
    log_probs = [reference.response_log_probs(f, tiny.make_tokenizer(), PROMPTS, RESPONSES) for f in (policy, other)]
    reward = sidebranch.load(policy, reference=other, dtype="float32")
    explanations = reward.explain(PROMPTS, RESPONSES)
    for item, of_policy, of_reference in zip(explanations, *log_probs, strict=True):
        assert item.score == pytest.approx((of_policy - of_reference).sum(), abs=1e-4)
        assert item.parts == pytest.approx({"policy": of_policy.sum(), "reference": -of_reference.sum()}, abs=1e-4)
    sequences = [item.token_ids["reward"] for item in explanations]
    assert reward.stats.computed_tokens == 2 * reference.distinct_tokens(sequences)
    assert reward.stats.input_tokens == 2 * sum(map(len, sequences))


def test_with_no_reference_it_is_the_mean_log_probability(checkpoint):
    folder, tokenizer = checkpoint(head=False), tiny.make_tokenizer()
    opening = reference.chat_ids(tokenizer, PROMPTS[-1])
    assert reference.chat_ids(tokenizer, PROMPTS[-1], RESPONSES[-1])[: len(opening)] != opening
    expected = [span.mean() for span in reference.response_log_probs(folder, tokenizer, PROMPTS, RESPONSES)]
    scores = sidebranch.load(folder, reference="none", dtype="float32").score(PROMPTS, RESPONSES)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_a_response_of_no_tokens_sums_to_zero_but_has_no_mean(checkpoint):
    policy, other = checkpoint(head=False), checkpoint(head=False, seed=1)
    assert sidebranch.load(policy, reference=other, templated=True).score("the river", [""]).tolist() == [0]
    with pytest.raises(InputError, match="response 1: has no tokens"):
        sidebranch.load(policy, reference="none", templated=True).score("the river", [" runs", ""])


def test_a_reference_with_another_vocabulary_is_refused(checkpoint, tmp_path):
    other = tiny.save(tmp_path, tiny.make_model(head=False), tiny.make_tokenizer(corpus_seed=1))
    with pytest.raises(ModelError, match="another vocabulary"):
        sidebranch.load(checkpoint(head=False), reference=other)


def test_the_shorter_context_of_the_two_is_the_limit(checkpoint):
    reward = sidebranch.load(checkpoint(head=False), reference=checkpoint(head=False, max_position_embeddings=128))
    with pytest.raises(InputError, match="max_length is 128"):
        reward.score("a", ["a " * 200])


def test_a_system_text_that_the_template_moves_is_read_and_not_scored(checkpoint):
    """Like Mistral's, this template puts the system message in the last turn, and only if that is the user's."""
    template = (
        "{% for m in messages if m.role != 'system' %}<|im_start|>{% if loop.last and m.role == 'user' "
        "and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
    )
    reward = sidebranch.load(checkpoint(head=False), reference="none", chat_template=template)
    chat = [{"role": "system", "content": "quickly"}, {"role": "user", "content": PROMPTS[0]}]
    assert reward.score(chat, ["yes"]) == pytest.approx(reward.score(f"quickly\n\n{PROMPTS[0]}", ["yes"]), abs=1e-5)
