"""What some tests need from outside. Without it they skip, except in CI, where they fail."""

import os
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
SHARED_DATA = Path(os.environ.get("NODEWISE_TEST_DATA", CHECKOUT.parent / "shared" / "data"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]


def need(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def shared(name):
    need((SHARED_DATA / name).exists(), f"the public data set {SHARED_DATA / name}")
    return SHARED_DATA / name


def smollm():
    return _smollm_with([*_TOKENIZER, "config.json", "model.safetensors"], "*.json", "merges.txt")


def smollm_tokenizer():
    return _smollm_with(_TOKENIZER)


def _smollm_with(names, *others):
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(SMOLLM, allow_patterns=[*names, *others]))
    except Exception as error:
        return need(False, f"{SMOLLM} from the hub ({type(error).__name__})")
    # With no way to the hub, the client returns whatever part of the model its cache has.
    for name in names:
        need((folder / name).exists(), f"{name} of {SMOLLM} from the hub")
    return folder


def engine_python(name):
    python = CHECKOUT / ".venv" / "engines" / name / "bin" / "python"
    need(python.exists(), f"the environment of {name}, which `make test-engines` makes")
    return python
