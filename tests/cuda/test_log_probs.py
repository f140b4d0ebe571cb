"""`log_probs` on the simulated card, with the Triton kernels."""

import pytest

import sidebranch
from testing import reference
from tests.cuda.models import ONE_LAYER


@pytest.mark.parametrize(("top_k", "temperature"), [(0, 2.0), (40, 0.7)])
def test_log_probs_match_transformers_and_never_wait_for_the_card(top_k, temperature, checkpoint, card):
    prompt, responses = [5, 6, 7], [[8, 9, 10], [8, 4150]]
    with card.outside():
        folder = checkpoint(head=False, **ONE_LAYER | {"vocab_size": 4200})
    reward = sidebranch.load(folder, reference="none", dtype="float32")
    waits = card.waits
    results = reward.log_probs(prompt, responses, top_k=top_k, temperature=temperature)
    assert card.waits == waits
    with card.outside():
        model = reference.language_model(folder)
        for found, response in zip(results, responses, strict=True):
            reference.assert_log_probs(found, model, prompt, response, top_k, temperature)
