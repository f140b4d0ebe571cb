"""Process reward models in each layout, and their steps' values as each one's authors get them from transformers."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from testing import tiny

MARKER = "<extra_0>"
QWEN_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."
SEPARATORS = {"qwen": "\n\n", "skywork": "\n", "trl": "\n", "shepherd": "\n", "rlhflow": "\n\n"}
_HEADS = {
    "qwen": ("Qwen2ForProcessRewardModel", {"score.0": 48, "score.2": 2}),
    "skywork": ("Qwen2ForPrmModel", {"v_head.summary": 1}),
}


def save_process_model(folder: Path, layout: str) -> Path:
    tokenizer = _sentencepiece_tokenizer() if layout == "shepherd" else tiny.make_tokenizer()
    if layout == "qwen":  # The marker is not special, so only sidebranch stops a response from forging it.
        tokenizer.add_tokens([AddedToken(MARKER, special=False, normalized=False)])
    model = tiny.make_model("mistral" if layout == "shepherd" else "qwen2", head=False, num_labels=2)
    if layout == "trl":
        model = tiny.randomised(transformers.AutoModelForTokenClassification.from_config(model.config), 0)
    tiny.save(folder, model, tokenizer)
    if layout in _HEADS:
        (name, modules) = _HEADS[layout]
        tensors = load_file(folder / "model.safetensors")
        generator = torch.Generator().manual_seed(0)
        for module, outputs in modules.items():
            tensors[f"{module}.weight"] = torch.randn(outputs, 48, generator=generator) / 5
            tensors[f"{module}.bias"] = torch.randn(outputs, generator=generator) / 5
        save_file(tensors, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
    return folder


def _sentencepiece_tokenizer() -> Any:
    """Returns a tokenizer like Mistral's, which prepends a space and BOS, and has a token for each of ки, + and -."""
    backend = Tokenizer(models.BPE(unk_token=tiny.PAD))
    splitters = [pre_tokenizers.Metaspace(prepend_scheme="always"), pre_tokenizers.Split("\n", "isolated")]
    backend.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    backend.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=340, special_tokens=[tiny.PAD, tiny.BOS], show_progress=False)
    backend.train_from_iterator([" ".join(tiny.WORDS), "+ - ки\n"] * 10, trainer)
    backend.post_processor = processors.TemplateProcessing(f"{tiny.BOS} $A", special_tokens=[(tiny.BOS, 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=tiny.BOS, pad_token=tiny.PAD)


class AuthorsWay:
    """Runs one chain at a time, with no code of sidebranch."""

    def __init__(self, folder: Path, layout: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._layout = layout
        kind = transformers.AutoModelForTokenClassification if layout == "trl" else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(folder, dtype=torch.float32).eval()
        self._tensors = load_file(folder / "model.safetensors") if layout in _HEADS else {}

    @torch.no_grad()
    def step_values(self, problem: str, steps: list[str]) -> list[float]:
        return list(getattr(self, f"_{self._layout}")(problem, steps).tolist())

    def _linear(self, module, hidden):
        return hidden @ self._tensors[f"{module}.weight"].T + self._tensors[f"{module}.bias"]

    def _qwen(self, problem, steps):
        turns = {"system": QWEN_SYSTEM, "user": problem, "assistant": MARKER.join(steps) + MARKER}
        text = self.tokenizer.apply_chat_template([{"role": k, "content": v} for k, v in turns.items()], tokenize=False)
        ids = self.tokenizer.encode(text, return_tensors="pt")
        logits = self._linear("score.2", self._linear("score.0", self.model.model(ids).last_hidden_state).relu())
        return logits.softmax(-1)[ids == self.tokenizer.encode(MARKER)[0]][:, 1]

    def _skywork(self, problem, steps):
        ids = self.tokenizer.encode(self.tokenizer.bos_token + problem + "\n")
        ends = []
        for step in steps:
            ids += [*(self.tokenizer.encode(step) if step else []), self.tokenizer.encode("\n")[-1]]
            ends.append(len(ids) - 1)
        return self._linear("v_head.summary", self.model.model(torch.tensor([ids]))[0])[0, ends, 0].sigmoid()

    def trl_ids(self, problem, steps):
        def encode(text):
            return self.tokenizer.encode(text, add_special_tokens=False)

        ids = [self.tokenizer.bos_token_id, *encode(problem)]
        ends = []
        for step in steps:
            ids += encode(step) + encode("\n")
            ends.append(len(ids) - 1)
        return ids, ends

    def _trl(self, problem, steps):
        ids, ends = self.trl_ids(problem, steps)
        return self.model(torch.tensor([ids])).logits[0, ends].softmax(-1)[:, 1]

    def _shepherd(self, problem, steps):
        ids = self.tokenizer.encode(f"{problem} " + "\n".join(f"{step} ки" for step in steps), return_tensors="pt")
        values = self.model(ids).logits[:, :, self.tokenizer.encode("+ -")[1:]].softmax(-1)[:, :, 0]
        return values[ids == self.tokenizer.encode("ки")[-1]]

    def _rlhflow(self, problem, steps):
        """The chat is run again for each step, and read before its last two tokens: + and the end of the turn."""
        chat = []
        values = []
        signs = [self.tokenizer.encode(sign)[-1] for sign in "+-"]
        for text in [f"{problem} {steps[0]}", *steps[1:]]:
            chat += [{"role": "user", "content": text}, {"role": "assistant", "content": "+"}]
            ids = self.tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=False)
            values.append(self.model(ids).logits[0, -3, signs].softmax(-1)[0])
        return torch.stack(values)
