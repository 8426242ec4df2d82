"""for and while: unrolled where the rounds are known, and otherwise followed once."""

from dataclasses import replace
from typing import TYPE_CHECKING

from nodewise.engines.importer.shell import syntax
from nodewise.engines.importer.shell.state import merge
from nodewise.engines.importer.shell.status import Status
from nodewise.engines.importer.shell.text import Text, refusal

if TYPE_CHECKING:
    from nodewise.engines.importer.shell.machine import Machine

MAX_ROUNDS = 1024


def run_for(machine: "Machine", node: syntax.For) -> Status:
    name, line, reading = node.name.written, node.name.line, machine.reading
    values: list[tuple[Text, bool]] = []
    for token in node.values or []:
        is_bare = any(not (p.is_quoted or isinstance(p, syntax.Literal)) for p in token.parts)
        has_glob = any(
            isinstance(p, syntax.Literal) and not p.is_quoted and set(p.text.chars) & set("*?")
            for p in token.parts
        )
        for field in machine.expander.fields(token):
            if has_glob:
                field = reading.hole(field.chars, line)
            is_many = not field.is_known and (has_glob or is_bare or "@" in token.written)
            values.append((field, is_many))
    if node.values is None:
        values = [(argument, not argument.is_known) for argument in machine.state.arguments]
    if len(values) > MAX_ROUNDS:
        raise refusal(line, f"this loop has more than {MAX_ROUNDS:,} rounds", f"for {name}")
    with machine.flow.catching("break"):
        for value, is_many in values:
            if is_many:
                machine.variables.set(name, reading.hole(f"${{{name}}}", line, [name]))
                _once(machine, node.body, line)
            else:
                machine.variables.set(name, value)
                _round(machine, node.body)
    return machine.status


def run_while(machine: "Machine", node: syntax.While) -> Status:
    flow, whole = machine.flow, syntax.Block([node.body, node.step])
    with flow.catching("break"):
        for _ in range(MAX_ROUNDS + 1):
            doubt, before = flow.doubt, _values(machine)
            answer = machine.run(node.condition).is_true
            if answer is False:
                return Status.SUCCESS
            if answer is None:
                _forget_counters(machine, node)
                flow.either(lambda: _once(machine, whole, node.line), lambda: Status.SUCCESS)
                break
            start = machine.state.copy()
            _round(machine, node.body)
            machine.run(node.step)
            # A loop that waits or retries: no round after the first tells anything new.
            if flow.doubt > doubt or _values(machine) == before:
                machine.reading.note(node.line, "This loop may repeat; it is read once.")
                machine.state = merge(start, [start, machine.state], machine.reading, node.line)
                break
        else:
            problem = f"this loop has more than {MAX_ROUNDS:,} rounds"
            raise refusal(node.line, problem, machine.reading.source)
    return Status.EXPECTED


def _values(machine: "Machine") -> object:
    state = machine.state
    machine.reading.spend(len(state.variables) / 10)
    variables = {name: variable.items for name, variable in state.variables.items()}
    return variables, state.arguments, len(machine.frame.input or ())


def _forget_counters(machine: "Machine", node: syntax.While) -> None:
    """In `for ((i = 0; i < $UNKNOWN; i++))`, the one round that is read stands for any `i`."""
    before = dict(machine.state.variables)
    machine.run(node.step)
    for name, variable in list(machine.state.variables.items()):
        if variable is not before.get(name):
            machine.variables.set(name, machine.reading.hole(f"${{{name}}}", node.line, [name]))


def _round(machine: "Machine", body: syntax.Node) -> None:
    with machine.flow.catching("continue"):
        machine.run(body)


def _once(machine: "Machine", body: syntax.Node, line: int) -> Status:
    """Follow one round that stands for them all."""
    machine.reading.note(line, "The rounds of this loop cannot be known; it is read once.")
    flow, output = machine.flow, machine.frame.output
    listed, departed, written = len(machine.commands), len(flow.departed), len(output or ())
    # A trial round finds what changes between rounds, such as a node's rank, to make it unknown.
    before = machine.state.copy()
    _any_round(machine, body, line)
    found = machine.state.variables
    machine.state = before
    before.variables = {name: found.get(name, old) for name, old in before.variables.items()}
    del machine.commands[listed:], flow.departed[departed:]
    _any_round(machine, body, line)
    if output is not None and len(output) > written:
        output.append(None)
    return Status.EXPECTED


def _any_round(machine: "Machine", body: syntax.Node, line: int) -> None:
    before = machine.state.copy()
    _round(machine, body)
    after = machine.state
    # A variable first set in the loop keeps its value; a counter or a growing list cannot.
    start = replace(
        after, variables=after.variables | before.variables, files=after.files | before.files
    )
    for path in after.files.keys() - before.files.keys():
        machine.reading.note(line, f"{path} is shown as one round of this loop writes it.")
    machine.state = merge(before, [start, after], machine.reading, line)
