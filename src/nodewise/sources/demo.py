"""The demo's task: rewrite a date, however it is spelled, as YYYY-MM-DD.

No date is in both the training and the validation rows.
"""

import datetime
import json
from pathlib import Path

from nodewise.storage.cache import fingerprint
from nodewise.storage.files import write_text

SOURCES = {"demo:train": range(1000), "demo:valid": range(1000, 1200)}

_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_SPELLINGS = (
    "{day} {month} {year}",
    "{month} {day}, {year}",
    "the {day}{ending} of {month}, {year}",
    "{month:.3} {day}{ending} {year}",
    "{day}-{month:.3}-{year}",
)
_FIRST = datetime.date(1950, 1, 1)
# Both are prime, so stepping by one through the other visits no day twice.
_DAYS, _STRIDE = 29_201, 11_171


def row(number: int) -> dict[str, str]:
    date = _FIRST + datetime.timedelta(days=number * _STRIDE % _DAYS)
    ending = {1: "st", 2: "nd", 3: "rd"}.get(0 if date.day // 10 == 1 else date.day % 10, "th")
    spelled = _SPELLINGS[number % len(_SPELLINGS)].format(
        day=date.day, ending=ending, month=_MONTHS[date.month - 1], year=date.year
    )
    return {"system": "Reply with YYYY-MM-DD.", "question": spelled, "answer": date.isoformat()}


def write(source: str, cache: Path) -> Path:
    text = "".join(json.dumps(row(number)) + "\n" for number in SOURCES[source])
    path = cache / "demo" / f"{source.removeprefix('demo:')}-{fingerprint(text)}.jsonl"
    if not path.exists():
        write_text(path, text)
    return path
