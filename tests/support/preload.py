"""The slow imports, made once in the process that ranks fork from."""

import importlib

from nodewise.trainer.entrypoints.silence_warnings import silence_warnings

silence_warnings()
for module in ("nodewise.trainer.entrypoints.train", "tests.support.runs", "pytest"):
    importlib.import_module(module)
for family in ("llama", "qwen2", "qwen3", "mistral"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
