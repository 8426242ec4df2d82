"""Fills the cache with tokenised data."""

import functools
import logging
from pathlib import Path

from nodewise.data.preprocess import preprocess
from nodewise.node import mailbox
from nodewise.ranks.inputs import unchanged
from nodewise.specs.data import DataSpec
from nodewise.specs.tasks import PreprocessTask
from nodewise.storage.cache import build_once

log = logging.getLogger(__name__)


def run(task: PreprocessTask) -> None:
    for spec in task.data:
        if not build_once(spec.entry, functools.partial(_build, spec, task.cache), mailbox.pulse):
            log.info("%s is in the cache already.", spec.entry)


def _build(spec: DataSpec, cache: Path, folder: Path) -> None:
    with unchanged([*spec.files, *spec.tokenizer.files], cache):
        found = preprocess(spec, folder)
    log.info("Tokenised %d rows to %d tokens in %s.", found.rows, found.tokens, spec.entry)
    for warning in found.warnings():
        log.warning("%s.", warning)
