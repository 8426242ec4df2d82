"""A row under the column names that formats know, whatever its source calls them."""

from collections.abc import Mapping
from typing import Any

from nodewise.core.config.column_names import KNOWN, OPTIONAL, PROMPTS
from nodewise.data.formats import cells

Fields = dict[str, Any]
# From our name to the file's. None hides the file's column of that name.
Columns = Mapping[str, str | None]
# A dataset_info.json's words for the fields and roles of a turn.
Tags = Mapping[str, str]

VIDEO_AND_AUDIO = ("video", "videos", "audio", "audios")
MEDIA = ("image", "images", *VIDEO_AND_AUDIO)
# A spreadsheet's header may have a space or a hyphen in place of the underscore.
_AS_WORDS = {
    name.replace("_", mark): name
    for name in (
        *("ground_truth", "reward_model", "data_source", "extra_info", "agent_name", "kto_tag"),
        *("chosen_response", "rejected_response", "rejected_messages"),
        *(f"rejected_{own}" for own in (*MEDIA, "tools", "system")),
    )
    for mark in " -"
}


def fields_of(given: dict[Any, Any], columns: Columns) -> tuple[Fields, set[str]]:
    """A row under our names, and those of them that the source has mapped."""
    gone = {(theirs or ours).strip().lower() for ours, theirs in columns.items()}
    row = cells.by_name(given, (*KNOWN, *gone))
    mapped = {ours: _cell(row, theirs, ours) for ours, theirs in columns.items() if theirs}
    if columns:
        row = {name: cell for name, cell in row.items() if name not in gone} | mapped
    for name in row.keys() & _AS_WORDS.keys():
        if _AS_WORDS[name] not in {*row, *gone}:
            row[_AS_WORDS[name]] = row.pop(name)
    # A document may link to a film, but a chat is about it.
    if "text" not in row or not row.keys().isdisjoint(PROMPTS):
        for name in (name for name in VIDEO_AND_AUDIO if row.get(name) not in cells.EMPTY):
            raise ValueError(
                f"the row has `{name}`, but nodewise trains on no video or audio. Use another"
                f" train.engine, or leave it out with {{path: FILE, columns: {{{name}: null}}}}"
            )
    return row, mapped.keys() - {"images"}


def agent_of(row: Mapping[str, Any]) -> str:
    """The name of verl's loop for the row."""
    return str(row.get("agent_name")).strip().lower()


def _cell(row: Fields, theirs: str, ours: str) -> Any:
    """`a.b` is the field `b` of the column `a`, unless a column has that very name."""
    name = theirs.strip().lower()
    if name in row:
        return row[name]
    outer, dot, inner = name.partition(".")
    if dot and isinstance(fields := cells.parsed(row.get(outer)), dict):
        return _cell(cells.by_name(fields, [inner]), inner, ours)
    # JSON rows leave out what they do not have. A misspelt name leaves its column unused.
    if ours in (*OPTIONAL, "images"):
        return None
    names = ", ".join(f"{name:.40}" for name in list(row)[:20])
    raise ValueError(f"there is no column `{theirs}` to read as `{ours}`. There are: {names}")
