"""Assignments and declarations."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from nodewise.engines.importer.shell.state import Variable
from nodewise.engines.importer.shell.syntax import Assignment, Literal, Parts, Token
from nodewise.engines.importer.shell.text import HOLE, Text, join

if TYPE_CHECKING:
    from nodewise.engines.importer.shell.machine import Machine

NAMED = re.compile(r"([A-Za-z_]\w*)(?:(\+?)=|$)", re.A)


class Variables:
    def __init__(self, machine: "Machine") -> None:
        self.machine, self.reading, self.expander = machine, machine.reading, machine.expander

    def get(self, name: str) -> Variable:
        return self.machine.state.variables.get(name) or Variable()

    def store(self, name: str, variable: Variable, line: int, keeps_lineage: bool = False) -> None:
        self.reading.spend(1 + len(variable.items) / 20)
        if "r" in self.get(name).flags:
            self.reading.note(line, f"{name} is read-only, so bash refuses to set it here.")
            return
        flags = variable.flags
        if "p" in flags or self.machine.state.exports_all:
            flags = flags - {"p"} | {"x"}
        lineage = variable.lineage if keeps_lineage else object()
        self.machine.state.variables[name] = replace(variable, flags=flags, lineage=lineage)

    def set(self, name: str, text: Text, key: str | None = "0", builds_on: bool = False) -> None:
        """A key of None is one that cannot be known."""
        old = self.get(name)
        if key is None:
            items = {"0": self.reading.hole(f"${{{name}}}", text.line, [name])}
        else:
            items = old.items | {key: text}
        flags = old.flags if key == "0" or old.is_array else old.flags | {"a"}
        if "A" not in flags:
            items = dict(sorted(items.items(), key=lambda item: (len(item[0]), item[0])))
        is_counted = key is not None and (old.is_counted or not old.is_array)
        self.store(name, Variable(items, flags, is_counted, old.lineage), text.line, builds_on)

    def set_array(self, name: str, values: list[Text], line: int, is_counted: bool) -> None:
        items = {str(index): value for index, value in enumerate(values)}
        self.store(name, Variable(items, self.get(name).flags | {"a"}, is_counted), line)

    def flag(self, name: str, added: str, removed: str = "") -> None:
        old = self.get(name)
        flags = (old.flags | frozenset(added)) - frozenset(removed)
        self.machine.state.variables[name] = replace(old, flags=flags)

    def key(self, name: str, subscript: Parts, line: int) -> str | None:
        text, variable = self.expander.text(subscript, line), self.get(name)
        if "A" in variable.flags:
            return text.chars if text.is_known else None
        index = self.expander.number(text)
        if index is not None and index < 0:
            index += _next_index(variable.items)
        return None if index is None or index < 0 else str(index)

    def assign(self, assignment: Assignment, text: Text | None = None) -> None:
        """`text` is the value, if it has been expanded already."""
        name, line, value = assignment.name, assignment.line, assignment.value
        builds_on = assignment.is_append or bool(re.search(rf"\$\{{?{name}\b", assignment.written))
        if isinstance(value, list):
            return self._assign_array(assignment, value, builds_on)
        text = text or self.expander.text(value.parts, line)
        key = self.key(name, assignment.subscript, line) if assignment.subscript else "0"
        old = self.get(name)
        before = old.items.get(key or "") if assignment.is_append else None
        if "i" in old.flags:
            total = join([before, text], line, "+") if before else text
            text, builds_on = self.expander.calculate(total, f"${{{name}}}"), False
        elif before:
            text = join([before, text], before.line)
        return self.set(name, text, key, builds_on)

    def _assign_array(self, assignment: Assignment, tokens: list[Token], builds_on: bool) -> None:
        name, old = assignment.name, self.get(assignment.name)
        items = dict(old.items) if assignment.is_append else {}
        is_counted = old.is_counted or not assignment.is_append
        index = _next_index(items)
        for token in tokens:
            bare = [
                p.text.chars if isinstance(p, Literal) and not p.is_quoted else ""
                for p in token.parts
            ]
            if bare[:1] == ["["] and "]" in bare and re.match(r"\[[^\]]+\]=", token.written):
                end = bare.index("]")
                key = self.key(name, token.parts[1:end], token.line)
                value = self.expander.text(token.parts[end + 1 :], token.line).cut(1)
                items[key or str(index)], is_counted = value, is_counted and key is not None
                index = _next_index(items)
                self.reading.spend(len(items) / 20)
                continue
            for field in self.expander.fields(token):
                items[str(index)], index = field, index + 1
                may_split = "@" in token.written or not all(
                    p.is_quoted or isinstance(p, Literal) for p in token.parts
                )
                is_counted = is_counted and not (may_split and HOLE.search(field.chars))
        flags = old.flags if old.is_array else old.flags | {"a"}
        self.store(
            name, Variable(items, flags, is_counted, old.lineage), assignment.line, builds_on
        )

    def declare(self, builtin: str, words: list[Token | Assignment]) -> None:
        """export, declare, typeset, local and readonly."""
        added, removed = {"export": "x", "readonly": "r"}.get(builtin, ""), ""
        # Bash expands every word before it sets any variable.
        targets: list[tuple[str, int, Assignment | None, Text | None]] = []
        for word in words:
            if isinstance(word, Assignment):
                value = word.value
                text = (
                    None if isinstance(value, list) else self.expander.text(value.parts, word.line)
                )
                targets.append((word.name, word.line, word, text))
                continue
            for field in self.expander.fields(word):
                if field.chars.startswith("-"):
                    added += field.chars[1:]
                elif field.chars.startswith("+"):
                    removed += field.chars[1:]
                elif match := NAMED.match(field.chars):
                    made = Assignment(match[1], None, bool(match[2]), word, "", field.line)
                    has_value = match[2] is not None
                    text = field.cut(match.end())
                    targets.append((match[1], field.line, made if has_value else None, text))
                else:
                    self.reading.note(field.line, f"`{builtin} {field.chars}` is not understood.")
        if builtin == "export" and "n" in added:
            added, removed = "", "xp"
        if "f" not in added.lower():
            is_local = builtin not in ("export", "readonly") and "g" not in added
            for name, line, assignment, text in targets:
                self._declare(name, line, assignment, text, added, is_local)
                self.flag(name, "r" * ("r" in added), removed)

    def _declare(
        self,
        name: str,
        line: int,
        assignment: Assignment | None,
        text: Text | None,
        added: str,
        is_local: bool,
    ) -> None:
        state = self.machine.state
        if is_local and state.hidden and name not in state.hidden[-1]:
            state.hidden[-1][name] = state.variables.get(name)
            if not (assignment and isinstance(assignment.value, list) and not assignment.is_append):
                state.variables[name] = Variable(flags=self.get(name).flags & {"x"})
        if not assignment and name not in state.variables and not set(added) & set("aA"):
            self.set(name, self.reading.hole(f"${{{name}}}", line, [name], is_unset=True))
        elif not assignment and "p" in self.get(name).flags and self.get(name).items:
            self.set(name, Text.at(self.get(name).text.chars, line))
        self.flag(name, "".join(set(added) & set("aAix")))
        if set(added) & set("nlu"):
            self.reading.note(line, f"The attributes given to {name} are not understood.")
            self.set(name, self.reading.hole(f"${{{name}}}", line, [name]))
        elif assignment:
            self.assign(assignment, text)

    def exported(self) -> dict[str, Text]:
        variables = self.machine.state.variables
        self.reading.spend(len(variables) / 20)
        return {
            name: variable.items["0"]
            for name, variable in variables.items()
            if "x" in variable.flags and "0" in variable.items and not variable.is_array
        }


def _next_index(items: dict[str, Text]) -> int:
    return max((int(key) for key in items if re.fullmatch("[0-9]{1,19}", key)), default=-1) + 1
