"""YAML as people mean it: `1e-5` is a number, `8:00:00` and `no` are text, a key stands once."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from nodewise.core.config import slips
from nodewise.core.config.yaml_limits import MAX_BYTES, BoundedComposer, Refused
from nodewise.core.text_files import decode
from nodewise.errors import UserError

_TAG = "tag:yaml.org,2002:"
_LONGEST_KEY = 1000
_BLANK_REST = re.compile(r"[ \t]*(#|\r|\n|\0)")


class _Loader(BoundedComposer, yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}

    def scan_to_next_token(self) -> None:
        """YAML forbids a tab only as indentation, but PyYAML refuses it between any tokens.

        libyaml and ruamel.yaml are no way out: both refuse one on a blank line or before a comment
        that has a line to itself.
        """
        line = self.line if self.pointer else -1
        super().scan_to_next_token()
        while self.peek() == "\t":
            is_between = self.flow_level or (self.line == line and self.column)
            if not (is_between or _BLANK_REST.match(self.buffer, self.pointer)):
                break
            while self.peek() in " \t":
                self.forward()
            super().scan_to_next_token()


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either this loader or a YAML 1.1 loader would not read as text."""


for _kind, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*(_[0-9]{3})*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _kind, re.compile(f"^(?:{_pattern})$"), None)
_Dumper.add_implicit_resolver(_TAG + "null", slips.NEEDS_QUOTES, None)


def parse(
    text: str, origin: str, is_config: bool = False, under: str = ""
) -> tuple[Any, dict[str, int]]:
    """The value of a YAML text, and the line of each of its dotted keys.

    In a config of ours, likely slips are refused. Another tool's file is read as that would.
    `under` is the key that the whole text is the value of.
    """
    lines: dict[str, int] = {}
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None, lines
        for key, node in _walk(root, under, lines):
            if isinstance(node, yaml.ScalarNode) and re.search("[\ud800-\udfff]", node.value):
                node.value = _joined(node)
            if is_config and (problem := slips.misreading(key, node, text)):
                raise Refused(f"{key}: {problem}" if key else problem, node.start_mark)
            if is_config and node.tag == f"{_TAG}int" and slips.takes_text(key):
                node.tag = f"{_TAG}str"
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        raise UserError(_explain(error, text, origin)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(
            f"{origin}:{line}: U+{ord(text[error.position]):04X} is not text. Delete it, or save"
            " the file as UTF-8."
        ) from None
    # PyYAML lets these out for an escape beyond Unicode, and for a number that is none.
    except (ValueError, OverflowError, IndexError) as error:
        raise UserError(f"{origin}: not valid YAML: {error!s:.200}") from None


def _walk(node: yaml.Node, key: str, lines: dict[str, int]) -> Iterator[tuple[str, yaml.Node]]:
    """Every node with the dotted key that it is the value of. Fills `lines`."""
    yield key, node
    prefix = f"{key}." if key else ""
    if isinstance(node, yaml.SequenceNode):
        for number, item in enumerate(node.value):
            yield from _walk(item, f"{prefix}{number}", lines)
    elif isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            if not isinstance(name, yaml.ScalarNode):
                raise Refused(
                    "a key must be a word. Put text like {{ x }} in quotes", name.start_mark
                )
            yield "", name
            if len(inner := f"{prefix}{name.value}") > _LONGEST_KEY:
                raise Refused(f"this key is over {_LONGEST_KEY:,} characters", name.start_mark)
            if inner in lines:
                problem = f"{inner} is already set on line {lines[inner]}. Keep one"
                raise Refused(problem, name.start_mark)
            lines[inner] = name.start_mark.line + 1
            yield from _walk(value, inner, lines)


def _joined(node: yaml.ScalarNode) -> str:
    """JSON writes an emoji as two escapes, which PyYAML leaves apart."""
    try:
        return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise Refused("a \\u escape here is half of a character", node.start_mark) from None


def _explain(error: yaml.MarkedYAMLError, text: str, origin: str) -> str:
    marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
    if isinstance(error, Refused):
        return f"{origin}:{marks[0].line + 1}: {str(error.problem).removesuffix('.')}."
    cause = ", ".join(filter(None, [error.context, error.problem]))[:300]
    # A line that lacks its colon, or a quote its end, is noticed only further on.
    if "simple key" in cause or "end of stream" in cause:
        marks.reverse()
    rows, first = re.split("\r\n|[\r\n\x85\u2028\u2029]", text), marks[0].line
    earlier = [n for n in range(first - 1, -1, -1) if rows[n].strip()[:1] not in ("", "#")]
    for number in (first, *earlier[:1]):
        if number < len(rows) and (hint := slips.hint(rows[number], is_suspect=number == first)):
            return f"{origin}:{number + 1}: not valid YAML: {cause}.{hint}"
    return f"{origin}:{first + 1}: not valid YAML: {cause}."


def read(path: Path, is_config: bool = False) -> tuple[Any, dict[str, int]]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the config file {path}: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES // 2**20} MiB, which no config is.")
    return parse(decode(raw, path), str(path), is_config)


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
