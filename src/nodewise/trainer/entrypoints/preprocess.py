"""Fills the cache with tokenised data."""

import functools
import logging
from pathlib import Path

from nodewise.cluster.agent import mailbox
from nodewise.core.specs.data import DataSpec
from nodewise.core.specs.tasks import PreprocessTask
from nodewise.core.storage.cache import build_once
from nodewise.data.preprocessing.build import preprocess
from nodewise.trainer.entrypoints.verify_inputs import verify_unchanged

log = logging.getLogger(__name__)


def run(task: PreprocessTask) -> None:
    for spec in task.data:
        if not build_once(
            spec.entry, functools.partial(_build, spec, task.cache), mailbox.report_progress
        ):
            log.info("%s is in the cache already.", spec.entry)


def _build(spec: DataSpec, cache: Path, folder: Path) -> None:
    with verify_unchanged([*spec.files, *spec.tokenizer.files], cache):
        found = preprocess(spec, folder)
    log.info("Tokenised %d rows to %d tokens in %s.", found.rows, found.tokens, spec.entry)
    for warning in found.warnings():
        log.warning("%s.", warning)
