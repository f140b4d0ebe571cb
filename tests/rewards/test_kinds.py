"""A new kind of reward is one file, and one line in the table of kinds."""

import json
import pickle

import numpy as np
import pytest
from typer.testing import CliRunner

import sidebranch
from sidebranch import InputError
from sidebranch.cli.app import app
from sidebranch.rewards.kinds import KINDS
from testing import reference, tiny

NEW_FILE = '''
"""Scores how much likelier the model finds one token than another as the start of its verdict on the chat."""

import numpy as np

from sidebranch.config.keys import ModelKeys
from sidebranch.planning.request import Readout, Request
from sidebranch.rewards.base import Evaluator
from sidebranch.rewards.results import Result, notices_of
from sidebranch.rows import each
from sidebranch.runtime.loading import Role


class OddsReward(Evaluator):
    class Keys(ModelKeys):
        tokens: list | None = None

    def __init__(self, recipe, setup):
        super().__init__(recipe, setup)
        self._tokens, self._encoder = np.array(recipe.settings["tokens"], np.int32), setup.chat_encoder(setup.model)
        [self._model] = setup.load_models([Role(setup.model, {Readout.LOG_PROB})])

    def evaluate_chunk(self, chunk, job):
        def requests(seq):
            positions = [len(seq.ids) - 1] * 2
            return [Request(seq.ids, Readout.LOG_PROB, positions, seq.prompt_length, self._tokens, self._model.number)]

        def result(seq, outputs):
            [(yes, no)] = outputs
            return Result(yes - no, notices=notices_of(seq, self._encoder.max_length))

        encoded = self._encoder.encode_rows(chunk.exchanges)
        return each(result, encoded, job.run(each(requests, encoded), chunk.screen))
'''
JOB = tiny.candidates()


@pytest.fixture
def odds(recipe, checkpoint, tmp_path, monkeypatch):
    (tmp_path / "odds_reward.py").write_text(NEW_FILE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(KINDS, "odds", "odds_reward:OddsReward")
    return recipe(kind="odds", model=checkpoint(head=False), tokens=[50, 60])


def test_a_new_kind_scores_right_everywhere_that_a_reward_goes(odds, checkpoint, serve, tmp_path):
    chats = [reference.chat_ids(tiny.make_tokenizer(), *pair) for pair in zip(*JOB, strict=True)]
    yes, no = (reference.log_probs(checkpoint(head=False), [[*ids, token] for ids in chats]) for token in (50, 60))
    expected = np.array([first[-1] - second[-1] for first, second in zip(yes, no, strict=True)])
    reward = sidebranch.load(odds)
    part = {"kind": "odds", "model": checkpoint(head=False), "tokens": [50, 60], "weight": 0.5, "dtype": "float32"}
    in_a_sum = sidebranch.load(tiny.write_recipe(tmp_path / "sum.toml", kind="sum", part={"a": part, "b": part}))
    for each in (reward, pickle.loads(pickle.dumps(reward)), sidebranch.load(serve(reward).url), in_a_sum):
        np.testing.assert_allclose(each(*JOB), expected, atol=1e-4)

    (file := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": JOB[0][0], "response": JOB[1][0]}))
    result = CliRunner().invoke(
        app, ["score", str(file), "--model", str(odds), "--output", str(tmp_path / "out.jsonl")]
    )
    assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "out.jsonl").read_text())["score"] == pytest.approx(expected[0], abs=1e-4)


def test_a_new_kinds_keys_are_checked_and_fingerprinted(odds, recipe, checkpoint):
    settings = {"kind": "odds", "model": checkpoint(head=False)}
    first, second = (sidebranch.load(recipe(**settings, tokens=[50, last])).describe() for last in (60, 61))
    assert first.fingerprint != second.fingerprint
    with pytest.raises(InputError, match="unknown key 'token'; did you mean tokens"):
        sidebranch.load(recipe(**settings, token=[1]))
    with pytest.raises(InputError, match="tokens must be a list"):
        sidebranch.load(recipe(**settings, tokens=1))
