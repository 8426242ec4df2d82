"""The tree of a script."""

from dataclasses import dataclass, field

from nodewise.engines.importer.shell.text import Text


@dataclass(frozen=True)
class Literal:
    text: Text
    is_quoted: bool


@dataclass(frozen=True)
class Parameter:
    written: str
    line: int
    is_quoted: bool
    name: str
    prefix: str = ""  # "#" for the length, "!" for indirection or keys
    subscript: "Parts | None" = None
    operator: str = ""
    operand: "Parts" = ()
    replacement: "Parts" = ()


@dataclass(frozen=True)
class Arithmetic:
    written: str
    line: int
    is_quoted: bool
    expression: "Parts"


@dataclass(frozen=True)
class Substitution:
    written: str
    line: int
    is_quoted: bool
    body: Text | None  # None where only the text matters, as in <(...)


type Part = Literal | Parameter | Arithmetic | Substitution
type Parts = tuple[Part, ...]


@dataclass(frozen=True)
class Token:
    """A word as written."""

    parts: Parts
    written: str
    line: int


@dataclass(frozen=True)
class Assignment:
    name: str
    subscript: Parts | None
    is_append: bool
    value: Token | list[Token]
    written: str
    line: int


@dataclass
class Redirect:
    descriptor: str
    operator: str
    # A heredoc's delimiter, until its body has been read.
    target: Token


@dataclass
class Simple:
    line: int
    source: str = ""
    assignments: list[Assignment] = field(default_factory=list)
    # Assignments appear here after `export` and its kin.
    words: list[Token | Assignment] = field(default_factory=list)
    redirects: list[Redirect] = field(default_factory=list)
    exports: bool = False


@dataclass(frozen=True)
class Test:
    """[[ ... ]]"""

    tokens: list[Token]


@dataclass(frozen=True)
class Calculation:
    """(( ... ))"""

    expression: Parts
    line: int


@dataclass(frozen=True)
class Block:
    nodes: "list[Node]"


@dataclass(frozen=True)
class Subshell:
    body: "Node"


@dataclass(frozen=True)
class Pipeline:
    stages: "list[Node]"


@dataclass(frozen=True)
class Not:
    body: "Node"


@dataclass(frozen=True)
class Chain:
    first: "Node"
    rest: "list[tuple[str, Node]]"  # each after its && or ||


@dataclass(frozen=True)
class If:
    arms: "list[tuple[Node, Node]]"
    otherwise: "Node"


@dataclass(frozen=True)
class Arm:
    patterns: list[Token]
    body: "Node"
    ending: str


@dataclass(frozen=True)
class Case:
    subject: Token
    arms: list[Arm]


@dataclass(frozen=True)
class For:
    name: Token
    values: list[Token] | None  # None for the positional arguments
    body: "Node"


@dataclass(frozen=True)
class While:
    condition: "Node"
    body: "Node"
    step: "Node"
    line: int


@dataclass(frozen=True)
class Function:
    name: str
    body: "Node"


@dataclass(frozen=True)
class Redirected:
    body: "Node"
    redirects: list[Redirect]


type Compound = Block | Subshell | Pipeline | Not | Chain | If | Case | For | While | Redirected
type Node = Simple | Test | Calculation | Function | Compound
