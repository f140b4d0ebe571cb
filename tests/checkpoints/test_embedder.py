"""Embedders as sentence-transformers 6 saves them, against that library."""

import json
import random
import re

import numpy as np
import pytest

import sidebranch
from sidebranch import InputError, ModelError
from testing import reference, tiny

pytestmark = pytest.mark.filterwarnings("ignore:truncated")

TEXTS = [*(tiny.text(random.Random(words), words) for words in (1, 3, 12, 15, 18, 90)), " The <s> river<|im_end|> on\n"]
REFERENCES = TEXTS[::-1]
PARTS = tiny.CHAT_TEMPLATE.replace("m.content", "m.content[0].text")


def save(tmp_path, template, side="right"):
    """The library gives any model that has a chat template a `message` modality, and then renders every text."""
    from sentence_transformers import SentenceTransformer

    tokenizer = tiny.make_tokenizer(template)
    tokenizer.truncation_side = tokenizer.init_kwargs["truncation_side"] = side
    plain = tiny.save(tmp_path / "plain", tiny.make_model("qwen3", head=False, num_hidden_layers=2), tokenizer)
    model = SentenceTransformer(str(plain), prompts={"query": "question stone:"})
    model.max_seq_length = 40
    model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    assert "message" in json.loads((folder / "sentence_bert_config.json").read_text())["modality_config"]
    return folder


@pytest.mark.parametrize(
    ("template", "side", "settings"),
    [
        (tiny.CHAT_TEMPLATE, "right", {}),
        (tiny.CHAT_TEMPLATE, "left", {"prompt_name": "query"}),
        (PARTS, "right", {"prompt_name": "query"}),
    ],
    ids=["no prompt", "cut on the left", "text parts"],
)
def test_a_qwen3_embedder_reads_its_texts_through_its_chat_template(template, side, settings, semantic, tmp_path):
    folder = save(tmp_path, template, side)
    (tmp_path / "baseline.txt").write_text("because")
    reward = sidebranch.load(semantic(model=folder, baseline="baseline.txt", overflow="truncate", **settings))
    expected = reference.adjusted_cosines(folder, TEXTS, REFERENCES, ["because"], **settings)
    np.testing.assert_allclose(reward.score("?", TEXTS, columns={"explanation": REFERENCES}), expected, atol=1e-5)


def test_the_chat_template_of_an_embedder_that_an_older_version_saved_is_not_used(semantic, tmp_path):
    folder = tiny.save_embedder(tmp_path / "model", "qwen3", {"pooling_mode_lasttoken": True})
    tiny.make_tokenizer().save_pretrained(folder)
    (tmp_path / "baseline.txt").write_text("because")
    reward = sidebranch.load(semantic(model=folder, baseline="baseline.txt", overflow="truncate"))
    expected = reference.adjusted_cosines(folder, TEXTS, REFERENCES, ["because"])
    np.testing.assert_allclose(reward.score("?", TEXTS, columns={"explanation": REFERENCES}), expected, atol=1e-5)


def test_each_window_of_a_long_text_has_the_template(semantic, tmp_path):
    reward, text = sidebranch.load(semantic(model=save(tmp_path, tiny.CHAT_TEMPLATE))), "river stone " * 300
    [found] = reward.explain("?", [text], columns={"explanation": ["stone"]})
    windows = re.findall(r"user\n(.*?)<\|im_end\|>", tiny.make_tokenizer().decode(found.token_ids["reward"]))
    assert len(windows) > 1
    assert "".join(windows) == text


def test_a_template_or_a_modality_that_would_lose_the_text_is_refused(semantic, tmp_path):
    folder = save(tmp_path, tiny.CHAT_TEMPLATE)
    with pytest.raises(InputError, match="leave no room for text"):
        sidebranch.load(semantic(model=folder, prompt="river " * 40))
    (folder / "chat_template.jinja").write_text("{{ messages[0].role }}")
    with pytest.raises(InputError, match="leaves the text out"):
        sidebranch.load(semantic(model=folder))
    config = json.loads((file := folder / "sentence_bert_config.json").read_text())
    config["modality_config"]["message"]["method_output_name"] = "pooler_output"
    file.write_text(json.dumps(config))
    with pytest.raises(ModelError, match="a first text with sentence-transformers"):
        sidebranch.load(semantic(model=folder))
