"""Works out which BOS and EOS tokens a reward model was trained with, beyond those that its chat template writes."""

import copy
import json
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tokenizers import processors

from sidebranch.checkpoints import gating
from sidebranch.checkpoints.checkpoint import Checkpoint
from sidebranch.checkpoints.head_layouts import has_reward_head
from sidebranch.checkpoints.origins import is_from_openrlhf, is_from_trl, is_trained_here, published_name

_STORED = "input_format.json"
# GRM and Skywork v0.1 are standard classifiers, so they can be recognised only by name.
_GRM = re.compile(r"GRM[-_].*(rewardmodel|sftreg).*", re.IGNORECASE)
_SKYWORK_V01 = re.compile(r"Skywork-Reward-(Llama-3\.1-8B|Gemma-2-27B)(-v0\.1)?", re.IGNORECASE)
# The model cards of these classes tokenise a chat without adding special tokens.
_ADD_NO_BOS = ("Qwen2ForRewardModel", gating.CLASS)
_CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
_BOS_IN_DOUBT = (
    "its files do not show whether it was trained with a BOS token before the rendered chat, which changes its scores. "
    "See its model card, and pass chat_template (--chat-template): its template as it is, or with {{ bos_token }} in "
    "front"
)
_EOS_IN_DOUBT = (
    "LLaMA-Factory may have trained its value head on an EOS that its chat template does not write, which changes its "
    "scores. Pass chat_template (--chat-template): its template as it is, or with {{ eos_token }} at the end"
)


@dataclass(frozen=True)
class InputFormat:
    ends_in_eos: bool = False  # Trailing newlines are dropped, and a space and EOS follow unless the text ends in EOS.
    adds_bos: bool = False  # The tokenizer's BOS is prepended, even if the template also writes one.
    ends_plain_text: bool = False  # With no chat template, EOS follows the response directly, as in TRL.

    def save(self, folder: Path) -> None:
        """Saves the format with a newly trained model, whose name and config no longer reveal it."""
        if self != InputFormat():
            (folder / _STORED).write_text(json.dumps(asdict(self)) + "\n")

    def adapt_tokenizer(self, tokenizer: Any) -> Any:
        """Returns the tokenizer, or a copy that also puts the EOS after a plain text."""
        if not self.ends_plain_text:
            return tokenizer
        opening, ending = _frame(tokenizer)
        added = {"opening": opening, "ending": [tokenizer.eos_token_id, *ending]}
        specials = [{"id": name, "ids": ids, "tokens": list(map(str, ids))} for name, ids in added.items()]
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="opening $A ending", special_tokens=specials
        )
        return tokenizer


def find_input_format(checkpoint: Checkpoint, has_given_template: bool) -> InputFormat:
    """Returns the input format that the reward head was trained on.

    If the user gives a chat template, no BOS is added beyond what that template writes.
    """
    if (stored := checkpoint.read_json(_STORED)) or is_trained_here(checkpoint):
        with checkpoint.reading(_STORED):
            found = InputFormat(**stored or {})
    elif not has_reward_head(checkpoint):
        found = InputFormat()
    elif is_from_openrlhf(checkpoint):
        found = InputFormat(ends_in_eos=True)
    elif has_given_template or checkpoint.tokenizer.chat_template:
        found = InputFormat(adds_bos=_card_adds_bos(checkpoint))
    else:
        found = InputFormat(ends_plain_text=checkpoint.tokenizer.eos_token_id is not None and is_from_trl(checkpoint))
    return replace(found, adds_bos=False, ends_plain_text=False) if has_given_template else found


def check_format_is_known(checkpoint: Checkpoint) -> None:
    """Raises if the model's files do not show whether its training added a BOS or an EOS to each chat."""
    if is_trained_here(checkpoint) or not has_reward_head(checkpoint) or not (text := _render_sample(checkpoint)):
        return
    doubts = {_BOS_IN_DOUBT: _is_bos_in_doubt(checkpoint, text), _EOS_IN_DOUBT: _is_eos_in_doubt(checkpoint, text)}
    if found := [doubt for doubt, holds in doubts.items() if holds]:
        raise checkpoint.error(". Also, ".join(found))


def _is_bos_in_doubt(checkpoint: Checkpoint, text: str) -> bool:
    if not (opening := _opening(checkpoint)):
        return False
    # The GRM reward models were trained with a second BOS. Their fine-tunes inherit the config key `vhead_layer_type`
    # whether or not they were trained that way, so the key leaves the BOS in doubt.
    if _starts_with(checkpoint, text, opening) and not hasattr(checkpoint.config, "vhead_layer_type"):
        return False
    if any(name in _ADD_NO_BOS for name in checkpoint.config.architectures or ()):
        return False
    return not (is_from_openrlhf(checkpoint) or _card_adds_bos(checkpoint) or is_from_trl(checkpoint))


def _is_eos_in_doubt(checkpoint: Checkpoint, text: str) -> bool:
    """Returns whether LLaMA-Factory may have trained the head on an EOS that the chat template does not write.

    LLaMA-Factory does not record which of its templates it used, and some, such as `gemma2`, append an EOS.
    """
    eos = checkpoint.tokenizer.eos_token
    return bool(checkpoint.value_head_files() and eos) and not text.rstrip().endswith(eos)


def _card_adds_bos(checkpoint: Checkpoint) -> bool:
    """Returns whether the model card adds special tokens to the rendered chat, as GRM's and Skywork v0.1's do."""
    if not (text := _render_sample(checkpoint)) or not (opening := _opening(checkpoint)):
        return False
    name = published_name(checkpoint)
    config = checkpoint.config
    if _SKYWORK_V01.fullmatch(name):  # Skywork removed BOS from the template, to avoid a second one.
        return not _starts_with(checkpoint, text, opening)
    if _GRM.fullmatch(name):
        return True
    # TRL's and LLaMA-Factory's value heads are always linear, so a value head with several layers is GRM's.
    tensors = checkpoint.shapes
    is_marked = hasattr(config, "vhead_layer_type") or "GRewardModel" in (config.architectures or ())
    return "v_head.summary.0.weight" in tensors or (is_marked and "v_head.summary.weight" in tensors)


def _opening(checkpoint: Checkpoint) -> list[int]:
    return _frame(checkpoint.tokenizer)[0]


def _frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the tokens that the tokenizer puts before and after any text."""
    sample = tokenizer.backend_tokenizer.encode("a")
    inner = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None] or [0]
    return sample.ids[: inner[0]], sample.ids[inner[-1] + 1 :]


def _starts_with(checkpoint: Checkpoint, text: str, opening: list[int]) -> bool:
    ids: list[int] = checkpoint.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
    return ids[: len(opening)] == opening


def _render_sample(checkpoint: Checkpoint) -> str:
    """Renders a short chat with the model's template. Returns "" if there is no template, or if it raises."""
    tokenizer = checkpoint.tokenizer
    for chat in (_CHAT, [{"role": "system", "content": "c"}, *_CHAT]) if tokenizer.chat_template else ():
        try:
            return str(tokenizer.apply_chat_template(chat, tokenize=False))
        except Exception:  # A template may raise anything. The error is reported later, when scoring.
            continue
    return ""
