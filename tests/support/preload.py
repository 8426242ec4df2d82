"""The slow imports, made once in the process that ranks fork from."""

import importlib
import os

from nodewise.ranks.noise import quieten

# Asking the CUDA runtime for devices would leave it unusable after a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
quieten()
for module in ("nodewise.ranks.train", "tests.support.runs", "pytest"):
    importlib.import_module(module)
for family in ("llama", "qwen2", "qwen3", "mistral"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")
