"""Tells a table's header from the title, notes and comments that people put above it."""

from nodewise.core.config.column_names import KNOWN


def names_columns(cells: list[str]) -> bool:
    return _known(cells) > 0


def count_titles(rows: list[list[str]]) -> int:
    """How many of a file's first rows stand above its header.

    Without a clear sign, none: a file of one column, under a name of its own, looks much the same.
    """
    filled = [(n, cells) for n, cells in enumerate(rows) if any(map(str.strip, cells))]
    if len(filled) < 2 or names_columns(filled[0][1]):
        return 0
    (number, last), above = filled[-1], [cells for _, cells in filled[:-1]]
    if _known(last) > 1:
        return number
    if names_columns(last) and all(map(_is_note, above)):
        is_word = len(above[0]) == 1 and " " not in above[0][0].strip()
        # In a file of one column, the last row may be a cell that happens to say "text".
        if _is_comment(above[0]) or len(above[0]) > 1 or (len(last) > 1 and not is_word):
            return number
    # The names are the user's own, so only a title that nobody would take for them is passed over.
    number, header = next((row for row in filled if not _is_note(row[1])), filled[0])
    first = filled[0][1]
    if _is_comment(first):
        is_title = len(first) != len(header) or _is_lone(first)
    else:
        is_title = len(first) > 1 and (" " in first[0].strip() or number > 1)
    return number if is_title and _is_note(first) and all(map(str.strip, header)) else 0


def _known(cells: list[str]) -> int:
    return len({cell.strip().lower() for cell in cells}.intersection(KNOWN))


def _is_note(cells: list[str]) -> bool:
    return _is_lone(cells) or _is_comment(cells)


def _is_lone(cells: list[str]) -> bool:
    return not any(map(str.strip, cells[1:]))


def _is_comment(cells: list[str]) -> bool:
    """A `#` by itself names a column of row numbers."""
    return cells[0].startswith("#") and bool(cells[0].strip("# "))
