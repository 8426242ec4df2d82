"""The most that a row may be. Each is far above real data, and stops a broken file early."""

from typing import Any

# Characters in a row of a file. The longest books have a tenth of it.
ROW_CHARACTERS = 64_000_000
# A chat is tokenised whole, at some hundreds of bytes of memory a character.
CHAT_CHARACTERS = 8_000_000
# The template renders the chat so far for each answer, so the time grows with the square.
TURNS = 4_000
NESTING = 100
# Text shrinks about 4-fold under gzip and templated rows 100-fold. One repeated byte: 1,000-fold.
GZIP_RATIO = 500

LONG_ROW = f"the row is over {ROW_CHARACTERS // 10**6} million characters"
DEEP_ROW = f"the row is nested too deeply, at over {NESTING} levels"


def check_size(value: Any) -> None:
    """Raises ValueError for a decoded row that is too deep or too long."""
    level, size = [value], 0
    for _ in range(NESTING + 1):
        size += sum(len(cell) if isinstance(cell, str | bytes) else 1 for cell in level)
        if size > ROW_CHARACTERS:
            raise ValueError(LONG_ROW)
        inner = [cell for cell in level if isinstance(cell, dict | list)]
        if not inner:
            return
        level = [c for cell in inner for c in (cell.values() if isinstance(cell, dict) else cell)]
    raise ValueError(DEEP_ROW)
