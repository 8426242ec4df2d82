"""CSV files in which text stays text when a spreadsheet opens them."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nodewise.core.storage.files import write_text

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def write_table(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Writes a CSV file. Text that would be taken for a formula gets an apostrophe before it."""
    lines = []
    for row in rows:
        # With the usual line end, a cell that holds either half of it is quoted.
        csv.writer(line := io.StringIO()).writerow(map(_cell, row))
        lines.append(line.getvalue().removesuffix("\r\n") + "\n")
    write_text(path, "".join(lines))


def _cell(value: Any) -> Any:
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value
