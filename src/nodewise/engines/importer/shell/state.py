"""The shell's variables, functions and files, and how undecided branches are joined."""

from dataclasses import dataclass, field, replace

from nodewise.engines.importer.shell.reading import Reading
from nodewise.engines.importer.shell.syntax import Node
from nodewise.engines.importer.shell.text import ARGUMENT, Text, join, quoted


@dataclass(frozen=True)
class Variable:
    # A scalar has the key "0", and a variable known to be unset has none.
    items: dict[str, Text] = field(default_factory=dict)
    # Of "a" (array), "A" (associative), "i" (integer), "r" (read-only), "x" (exported) and
    # "p" (preset: child shells inherit it, but it is not among the script's own exports).
    flags: frozenset[str] = frozenset()
    # False for an array whose length, and so each element's index, cannot be known.
    is_counted: bool = True
    # Kept by an assignment that builds on the old value.
    lineage: object = field(default_factory=object)

    @property
    def is_array(self) -> bool:
        return bool(self.flags & {"a", "A"})

    @property
    def text(self) -> Text:
        values = list(self.items.values())
        return join(values, values[0].line if values else 0, " ")


@dataclass
class State:
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, Node] = field(default_factory=dict)
    files: dict[str, Text] = field(default_factory=dict)
    arguments: tuple[Text, ...] = ()
    # The user has passed no arguments, so $1 is unknown rather than empty.
    is_open: bool = False
    # For each running function, what its local variables hide.
    hidden: tuple[dict[str, Variable | None], ...] = ()
    exports_all: bool = False

    def copy(self) -> "State":
        return replace(
            self,
            variables=dict(self.variables),
            functions=dict(self.functions),
            files=dict(self.files),
            hidden=tuple(map(dict, self.hidden)),
        )

    def restore(self, saved: dict[str, Variable | None]) -> None:
        for name, variable in saved.items():
            if variable is None:
                self.variables.pop(name, None)
            else:
                self.variables[name] = variable


def merge(base: State, branches: list[State], reading: Reading, line: int) -> State:
    """What holds whichever of the branches ran. All of them started from `base`."""
    merged = branches[0].copy()
    for other in branches[1:]:
        merged.functions |= other.functions
        for frame, theirs in zip(merged.hidden, other.hidden, strict=False):
            frame.update(theirs | frame)
        if [text.chars for text in other.arguments] != [text.chars for text in merged.arguments]:
            merged.arguments = (reading.hole("$@", line, "@"),)
    for name in dict.fromkeys(name for branch in branches for name in branch.variables):
        reading.spend(0.05 * len(branches))
        versions = [branch.variables.get(name) for branch in branches]
        if any(version is not versions[0] for version in versions):
            merged.variables[name] = _variable(
                name, base.variables.get(name), versions, reading, line
            )
    for path in dict.fromkeys(path for branch in branches for path in branch.files):
        reading.spend(0.05 * len(branches))
        contents = [branch.files[path] for branch in branches if path in branch.files]
        merged.files[path] = contents[0]
        if any(content.chars != contents[0].chars for content in contents):
            old = base.files.get(path, Text.at("", line))
            is_kept = all(content.chars.startswith(old.chars) for content in contents)
            rest = reading.hole(f"$(cat {path})", line)
            merged.files[path] = join([old, rest], old.line) if is_kept else rest
            reading.note(line, f"What {path} holds depends on a condition that cannot be decided.")
    return merged


def _variable(
    name: str, old: Variable | None, versions: list[Variable | None], reading: Reading, line: int
) -> Variable:
    present = [version for version in versions if version]
    flags = frozenset().union(*(version.flags for version in present))
    texts = [version.text for version in present]
    reading.spend(0, sum(len(text.chars) for text in texts))
    if len(present) == len(versions):
        values = [{key: text.chars for key, text in v.items.items()} for v in present]
        if all(value == values[0] for value in values):
            return replace(present[0], flags=flags, is_counted=all(v.is_counted for v in present))
        is_kin = old and all(version.lineage is old.lineage for version in present)
        if old and is_kin and (kept := _extended(name, old, texts, reading, line)):
            return replace(kept, flags=flags)
    if all(text.is_known for text in texts):
        reading.note(line, f"{name} depends on a condition that cannot be decided.")
    return Variable({"0": reading.hole(f"${{{name}}}", line, [name])}, flags, is_counted=False)


def _extended(
    name: str, old: Variable, texts: list[Text], reading: Reading, line: int
) -> Variable | None:
    """The old value, if every branch only added to it."""
    known = old.text.chars
    if not known.strip() or not all(known in text.chars for text in texts):
        return None
    befores, _, afters = zip(*(text.chars.partition(known) for text in texts), strict=True)
    if old.is_array and (any(befores) or any(after[:1].strip() for after in afters)):
        return None
    hole, space = reading.hole(f"${{{name}}}", line, [name]), Text.at(" ", line)

    def mark(additions: tuple[str, ...], edge: int) -> list[Text]:
        added = [addition for addition in additions if addition.strip()]
        for addition in added:
            reading.note(
                line,
                f"{quoted(reading.show(addition))} is added to {name} under a condition that "
                "cannot be decided, and is left out.",
            )
        if not known[~edge].isspace() and not all(addition[edge].isspace() for addition in added):
            return [hole]
        # Whole options are dropped, since a mark would pass for the value of the one before.
        return [] if all(ARGUMENT.match(addition.lstrip()) for addition in added) else [space, hole]

    before, after = mark(befores, -1), mark(afters, 0)
    if old.is_array:
        marks = {str(len(old.items) + 1_000_000): hole} if after else {}
        return replace(old, items=old.items | marks, is_counted=False)
    return replace(old, items={"0": join([*before[::-1], old.text, *after], old.text.line)})
