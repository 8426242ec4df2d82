"""Silences what libraries say at every start about packages that we deliberately do without."""

import logging
import os
import warnings


def silence_warnings() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    warnings.filterwarnings("ignore", category=FutureWarning)
    warnings.filterwarnings("ignore", message=r".*(Transformer ?Engine|[Aa]pex|absl|barrier\(\))")
    warnings.filterwarnings("ignore", message=r"torch\.distributed is disabled|The argument order")
    for name in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    logging.getLogger("megatron").setLevel(logging.ERROR)
