"""The real chat templates that TRL ships, on tiny tokenizers, and a tool to call in them."""

import functools
import importlib.metadata
import re
from pathlib import Path

from tests.support import tiny

FOLDER = Path(str(importlib.metadata.distribution("trl").locate_file("trl/chat_templates")))
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_SPECIAL = re.compile(
    r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant)>"
    r"|</?tool_(?:call|response)>|<(?:start|end)_of_\w+>"
)
# Tokens that a template puts together from pieces.
_BUILT = ["<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]
_LLAMA = ["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>", "<|start_header_id|>"]
_QWEN = ["<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
R1, _R1_END = "deepseek_r1_distill", "<\uff5cend\u2581of\u2581sentence\uff5c>"
# Each template's special tokens, how many BOS it writes, and the token that ends an answer.
REAL = {
    "llama3_2": (_LLAMA, 1, "<|eot_id|>"),
    "qwen2_5": (_QWEN, 0, "<|im_end|>"),
    "qwen3": (_QWEN, 0, "<|im_end|>"),
    R1: (["<s>", _R1_END], 1, _R1_END),
    "smollm2": (_QWEN, 0, "<|im_end|>"),
    "mistral": (["<s>", "</s>"], 1, "</s>"),
}
NO_THOUGHT = "<think>\n\n</think>\n\n"
FUNCTION = {"name": "add", "arguments": {"a": 1}}
SCHEMA = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]


def tokenizer_of(source):
    specials = list(dict.fromkeys(["<s>", "</s>", *_SPECIAL.findall(source), *_BUILT]))
    return tiny.tokenizer(source, specials)


@functools.cache
def real(name):
    return tiny.tokenizer((FOLDER / f"{name}.jinja").read_text(), REAL[name][0])
