"""A row's cells as the values that a format needs. Each raises ValueError with the cause."""

import ast
import json
import re
from collections.abc import Container
from decimal import Decimal
from typing import Any

from nodewise.data.readers import limits
from nodewise.data.readers.json_files import DECODER

# What a cell with nothing in it may be. A CSV file holds an empty list as text.
EMPTY: tuple[Any, ...] = (None, "", [], "[]")
HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
_WRITTEN_ROLE = re.compile(
    r"""\s*(\[\s*)?\{.*?["'](role|from)["']\s*:""", re.DOTALL | re.IGNORECASE
)
_SPEAKERS = ("system", "user", "human", "assistant", "gpt", "tool")
# pandas holds Parquet's lists as NumPy's, which print with no commas, or as `array(...)`.
_NUMPYS_MARKS = re.compile(
    r"""(?P<kept>'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?)"""
    r"|(?P<gap>(?<=[})])\s+(?=\{|array\())|\barray(?=\()|,\s+dtype=object"
)


def text(cell: Any, name: str) -> str:
    if isinstance(cell, bool) or not isinstance(cell, str | int | float) or cell != cell:
        raise ValueError(f"`{name}` must be text, not {cell!r:.40}")
    # Python would write 0.00001 as 1e-05.
    found = format(Decimal(repr(cell)), "f") if isinstance(cell, float) else str(cell)
    if HALF_CHARACTER.search(found):
        raise ValueError(f"`{name}` holds half of a Unicode character (a lone surrogate)")
    return found


def parsed(cell: Any) -> Any:
    """What a cell spells in JSON, or as pandas writes it to a CSV file. Or else the cell."""
    if not isinstance(cell, str):
        return cell
    if not cell.strip():
        return None
    try:
        try:
            value = DECODER.decode(cell)
        except json.JSONDecodeError:
            value = _python_literal(cell)
    except RecursionError:
        raise ValueError(limits.DEEP_ROW) from None
    limits.check_size(value)
    return value


def _python_literal(cell: str) -> Any:
    if len(cell) > limits.CHAT_CHARACTERS:
        return cell
    written = _NUMPYS_MARKS.sub(
        lambda mark: "," if mark["gap"] else mark["kept"] or "", cell.strip()
    )
    try:
        # By way of JSON, which makes tuples lists and refuses sets and bytes.
        return json.loads(json.dumps(ast.literal_eval(written)))
    except (SyntaxError, ValueError, TypeError, MemoryError):
        return cell


def listed(cell: Any, name: str) -> list[Any]:
    if not isinstance(value := parsed(cell), list | None):
        raise ValueError(f"`{name}` must be a list, not {cell!r:.40}")
    return value or []


def holds_turns(cell: Any) -> bool:
    if not isinstance(cell, str):
        return isinstance(cell, list)
    if _WRITTEN_CHAT.match(cell):
        return True
    turns = parsed(cell) if _WRITTEN_ROLE.match(cell) else None
    return isinstance(turns, list) and all(map(_is_turn, turns))


def one_turn(cell: Any) -> dict[str, Any] | None:
    """A CSV file holds a turn as text. An answer in JSON has other fields, or no speaker's role."""
    turn = parsed(cell) if isinstance(cell, str) and _WRITTEN_ROLE.match(cell) else cell
    return turn if isinstance(cell, dict) or _is_turn(turn) else None


def _is_turn(value: Any) -> bool:
    """Whatever the order of its fields."""
    turn = by_name(value, ()) if isinstance(value, dict) else {}
    return any(
        turn.keys() == {role, content} or (content in turn and turn.get(role) in _SPEAKERS)
        for role, content in (("role", "content"), ("from", "value"))
    )


def by_name(fields: dict[Any, Any], used: Container[str]) -> dict[str, Any]:
    """Whatever the letter case of the names, and the space around them.

    Two that differ in no other way are refused, if the name is one of those `used`. NaN, which
    is pandas' empty cell, becomes None.
    """
    fields = {name: cell if cell == cell else None for name, cell in fields.items()}
    found = {str(name).strip().lower(): cell for name, cell in fields.items()}
    if len(found) < len(fields):
        # Joined tables have both spellings, each empty where the other is not.
        for name, cell in fields.items():
            plain = str(name).strip().lower()
            if found[plain] in (None, ""):
                found[plain] = cell
            elif plain in used and cell not in (None, "", found[plain]):
                raise ValueError(f"two fields are named `{plain:.40}`, apart from case. Rename one")
    return found
