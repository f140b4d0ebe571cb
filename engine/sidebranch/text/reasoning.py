"""A response's reasoning, which is a field of its turn or a <think> block in its text, and what lies outside it."""

from sidebranch.text.chats import Chat
from sidebranch.text.messages import REASONING, Message

TAG = "think"
OPENING, CLOSING = f"<{TAG}>", f"</{TAG}>"
_LONGEST_GAP = 64  # This much white space may follow the <think> that ends a prompt.


def opens_reasoning(prompt: Chat) -> bool:
    """Says whether the prompt ends in <think>, so that its response starts inside the block."""
    ending: str = prompt[-1]["content"][-_LONGEST_GAP:]
    return ending.rstrip().endswith(OPENING)


def has_reasoning(turn: Message) -> bool:
    return REASONING in turn or OPENING in turn["content"] or CLOSING in turn["content"]


def inline_reasoning(turn: Message, is_open: bool = False) -> str:
    """Returns a turn as the policy wrote it. If the block `is_open` already, its opening is put in front."""
    text: str = turn["content"]
    if REASONING in turn:
        return f"{OPENING}{turn[REASONING]}{CLOSING}\n{text}"
    return OPENING + text if is_open and not text.lstrip().startswith(OPENING) else text


def final_answer(text: str) -> str:
    """Returns what follows the last block. Where a block never closes, there is no answer."""
    rest = text.rpartition(CLOSING)[2]
    return "" if OPENING in rest else rest


def outside_blocks(text: str, block: str = "") -> str:
    """Puts `block` in place of each block. Every closing tag ends one, and one left open takes the rest."""
    *closed, rest = text.split(CLOSING)
    kept = [(piece.partition(OPENING)[0] if OPENING in piece else "") for piece in closed]
    return block.join([*kept, rest.partition(OPENING)[0]])


def _visible_text(text: str) -> str:
    """Removes each block. Only the first can have opened before the text, so a later stray tag hides nothing."""
    first, *later = text.split(CLOSING)
    first = "" if later and OPENING not in first else first
    kept = [piece.partition(OPENING)[0] for piece in (first, *later)]
    joined = "".join(kept)
    return " ".join(kept) if OPENING in joined or CLOSING in joined else joined  # Two halves must not form a tag.


def drop_reasoning(response: Chat, is_open: bool = False) -> Chat:
    """Returns the response without its reasoning, and without the white space that followed that."""
    if not is_open and not any(map(has_reasoning, response)):
        return response
    dropped = []
    for turn in response:
        if turn["role"] == "assistant" and (is_open or has_reasoning(turn)):
            text = turn["content"] if REASONING in turn else inline_reasoning(turn, is_open)
            text = text if (outside := _visible_text(text)) == text else outside.lstrip()
            turn = {key: value for key, value in turn.items() if key != REASONING} | {"content": text}
        dropped.append(turn)
        is_open = False
    return dropped
