"""The slow imports, made once in the process that ranks fork from."""

import importlib

from nodewise.ranks.noise import quieten

quieten()
for module in ("nodewise.ranks.train", "tests.support.runs", "pytest"):
    importlib.import_module(module)
for family in ("llama", "qwen2", "qwen3", "mistral"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
