import numpy as np
import pytest

import sidebranch
from testing import reference, tiny


@pytest.mark.parametrize("pad_id", [0, 3, None], ids=["separate pad", "pad is EOS", "no pad"])
def test_the_head_is_read_where_transformers_reads_it(pad_id, checkpoint):
    folder, job = checkpoint(pad_token_id=pad_id), tiny.candidates()
    scores = sidebranch.load(folder, dtype="float32").score(*job)
    np.testing.assert_allclose(scores, reference.scalar_scores(folder, *job), atol=1e-4)
    assert scores.min() < 0 < scores.max(), "raw values, with no softmax or sigmoid"


def test_a_sequence_may_be_a_prefix_of_another_or_all_padding(checkpoint):
    folder, responses = checkpoint(), ["", " stone", " stone of", " stone<pad><pad>", "<pad> stone"]
    explanations = sidebranch.load(folder, templated=True, dtype="float32").explain("<pad>", responses)
    expected = reference.head_values(folder, [item.token_ids["reward"] for item in explanations])
    np.testing.assert_allclose([item.score for item in explanations], expected, atol=1e-4)
    assert explanations[1].score == explanations[3].score


def test_bfloat16_scores_do_not_tie(checkpoint):
    responses = [f"the answer is {number}" for number in range(300)]
    assert len(set(sidebranch.load(checkpoint(), dtype="bfloat16").score("question", responses))) == 300
