"""Repairs what a forum or an editor does to a script, keeping every line at its number."""

import re

from nodewise.engines.importer.shell.outline import Outline
from nodewise.engines.importer.shell.reading import Reading
from nodewise.engines.importer.shell.scanner import Scanner
from nodewise.engines.importer.shell.text import ARGUMENT, HOLE, MAX_LENGTH, Text, quoted, refusal

ODD_SPACE = re.compile("[\u00a0\u2002-\u200a\u202f\u3000]")
FENCE = re.compile(r"\s*+(?:```+|~~~+)\s*+([\w+-]*+)\s*$")
SHELLS = ("", "bash", "sh", "shell", "zsh", "console", "slurm", "sbatch", "shell-script")
TRAINER = r"(?:torchrun|python[\d.]*|deepspeed|accelerate|swift|megatron|llamafactory-cli|srun)"
SHELL_LINE = re.compile(
    rf"""#|["'$({{}})|&;<:]|\[\[?\s|[A-Za-z_]\w*(\[.*\])?\+?=|[\w:.-]+\s*\(\s*\)|[.~]*/|\. |!\s"""
    rf"|({TRAINER}|then|elif|else|fi|done|esac|function|echo|printf|export|set|unset|local|declare"
    r"|readonly|source|cd|module|ml|conda|pip3?|uv|ray|bash|sh|eval|exec|env|nohup|cat|mkdir|rm|cp"
    r"|mv|ln|ls|git|ssh|mpirun|sbatch|docker|singularity|apptainer|ulimit|exit|sleep|wait|trap|let"
    r"|read|test|Rscript|Xvfb)(\s|;|$)|case\s.*\sin\b|for\s+(\(|\w+(\s+in\b|\s*;|\s+do\b|$))"
)
# These start English sentences too.
AMBIGUOUS = re.compile(r"(if|while|until|do|time)(\s|$)")
ADVICE = re.compile(
    r"(set|export|source|exit|read|test|wait|let|if|while|do|then|for|case|local|time) "
    r"(?=(.* )?(the|your?|this|these|it|is|are|to|of|up|we|my)\b)[\w',]+( [\w',]+)+[.:!?]?$"
)
BODY_FOLLOWS = re.compile(r"[ \t]*(if|while|until|for) .*\n\s*(then|do)\s")
MAX_PROSE = 2000
MAX_LINES = 10_000
SHELL_SIGN = re.compile(r"[$=|<>;/]|&&|\s--?\w|\s\[\[?\s|\(\(|\\$")
SURELY_PROSE = re.compile(
    r"[A-Z][a-z]*(['\u2019][a-z]+)?[,:!.?]*(\s|$)|[^\s=/'\"$]*[^\x00-\x7f]|[-*]\s|\*\*|\d+[.)]\s"
    r"|[-=_*]{3,}\s*$|\[\w|@\w|\w+Error\b"
)
SENTENCE = re.compile(r"\w[:?!.]$|^\w+,|\s\(|^[^(]*\)\s*\w|:[()]")


def clean(script: str, reading: Reading) -> Text:
    if len(script) > MAX_LENGTH:
        raise refusal(1, f"the script is longer than {MAX_LENGTH:,} characters", script)
    script = re.sub("\r+\n?", "\n", re.sub("\ufeff|\u200b", "", script.replace("\r\n", "\n")))
    rows = script.split("\n")
    if any(rows[MAX_LINES:]):
        raise refusal(
            MAX_LINES + 1, f"the script is longer than {MAX_LINES:,} lines", rows[MAX_LINES]
        )
    for line, row in enumerate(rows, 1):
        if "\0" in row or HOLE.search(row):
            raise refusal(line, "this is not the text of a script", ascii(row))
    if spaced := [line for line, row in enumerate(rows, 1) if ODD_SPACE.search(row)]:
        reading.note(spaced[0], "Non-breaking spaces, from here on, are read as plain ones.")
    rows = _unfence([ODD_SPACE.sub(" ", row) for row in rows], reading)
    lines = tuple(line for line, row in enumerate(rows, 1) for _ in range(len(row) + 1))
    return Text("\n".join(rows) + "\n", lines, 1)


def _unfence(rows: list[str], reading: Reading) -> list[str]:
    fences = [index for index, row in enumerate(rows) if FENCE.match(row)]
    # A valid script can hold a fence only in a heredoc or in quotes, as part of a prompt.
    if not fences or re.search(
        r"""<<|(=|echo |printf |--\S+ )["']""", "\n".join(rows[: fences[0]])
    ):
        return rows
    if len(fences) % 2 or sum(bool(SHELL_LINE.match(row)) for row in rows[: fences[0]]) > 3:
        return rows
    reading.note(fences[0] + 1, "The Markdown fences, and the prose around them, are left out.")
    kept, language, heredoc = [], None, None
    for row in rows:
        fence = None if heredoc else FENCE.match(row)
        if fence:
            language = fence[1].lower() if language is None else None
        is_script = not fence and language in SHELLS
        if is_script and heredoc:
            heredoc = None if row.strip() == heredoc else heredoc
        elif is_script and (opened := re.search(r"""(?<!<)<<-?\s*['"]?([A-Za-z_]\w*)""", row)):
            heredoc = opened[1]
        is_stray = language is None and not fence and _is_surely_script(row.strip())
        kept.append(row if is_script or is_stray else "")
    return kept


def _is_surely_script(row: str) -> bool:
    return bool(
        ARGUMENT.match(row) or re.match(rf"#SBATCH|(export )?\w+=|{TRAINER} .*(--|\.py|\\$)", row)
    )


def repair_line(outline: Outline) -> None:
    """Pass over what is not shell on a line that starts a statement.

    The outline calls this, so that the inside of a string or a heredoc is never touched.
    """
    scanner = outline.scanner
    whole = scanner.rest_of_line(scanner.at)
    row, line, note = whole.strip(), scanner.line, scanner.reading.note
    if len(whole) > MAX_PROSE:
        return
    if re.match(r"SBATCH\s+-|!\s?/(usr/)?bin/", row):
        note(line, f"{quoted(row)} is read as if it began with #.")
        outline.comment(whole)
    elif FENCE.match(row) or row in ("`", "``"):
        note(line, "The backticks on this line are left out.")
        scanner.at += len(whole)
    elif prompt := re.match(rf"\s*\$ (?={TRAINER} |\w+=)", whole):
        note(line, "The prompt sign $ is left out.")
        scanner.at += prompt.end()
    elif row.startswith("`"):
        _unquote(scanner, whole)
    elif row and _is_prose(row, scanner) and not _unquote(scanner, whole):
        note(line, f"{quoted(row)} is read as prose, and left out.")
        scanner.at += len(whole)


def _is_prose(row: str, scanner: Scanner) -> bool:
    if BODY_FOLLOWS.match(scanner.chars, scanner.at):
        return False
    if ADVICE.match(row):
        return not re.match(r"for \w+ in |case \w+ in$|then echo |do echo ", row)
    if SHELL_LINE.match(row) or ARGUMENT.match(row):
        return bool(re.fullmatch(r"\(\w+( [\w',]+){2,}[.!?]\)", row))
    bare = re.sub(r"""`[^`]*(`|$)|"[^"]*("|$)|(?<= )'[^']*('|$)""", "", row).strip()
    is_sentence = bool(SENTENCE.search(bare) or (bare.count("'") % 2 and re.search(r"\w'\w", bare)))
    if AMBIGUOUS.match(row):
        return is_sentence and not SHELL_SIGN.search(bare) and len(bare.split()) > 3
    if not SURELY_PROSE.match(row) and (not is_sentence or SHELL_SIGN.search(bare)):
        return False
    name = re.escape(row.split()[0])
    scanner.reading.spend(0, len(scanner.chars) // 20)
    return not re.search(rf"function\s+{name}\s|{name}[ \t]*\([ \t]*\)", scanner.chars)


def _unquote(scanner: Scanner, row: str) -> bool:
    """Step inside Markdown backticks that hold the script, and blank the closing ones."""
    opener = re.search(rf"(`+)(?:bash |sh )?\s*(?=#|!/|SBATCH|export |set |\w+=|{TRAINER} )", row)
    if not opener:
        return False
    start, end = scanner.at + opener.end(), scanner.at + len(row)
    inside = row[opener.end() :]
    if re.match(rf"[^`]*{opener[1]}", inside) and row.count(opener[1]) % 2 == 0:
        if not re.search(rf"{TRAINER} [^`]*(--|\.ya?ml|=)", inside):
            return False
        closer = start + inside.index("`")
    else:
        rows = re.compile(r".+").finditer(scanner.chars, end)
        last = next((other for other in rows if other[0].count(opener[1]) % 2), None)
        closer = last.start() + last[0].rindex(opener[1]) if last else len(scanner.chars)
    scanner.reading.spend(0, len(scanner.chars) // 20)
    scanner.reading.note(scanner.line, "The backticks around the script are left out.")
    tail = len(scanner.rest_of_line(closer))
    chars = scanner.chars
    scanner.chars = chars[: start - 1] + "\n" + chars[start:closer] + " " * tail
    scanner.chars += chars[closer + tail :]
    scanner.text = Text(scanner.chars, scanner.text.lines, 1)
    scanner.at = start - 1
    return True
