"""A script, or a trainer's YAML file, as a config with its review."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nodewise.core.config.finding import Finding, in_order
from nodewise.core.config.loader import FILL_IN
from nodewise.core.config.schema import KEYS
from nodewise.core.text_files import decode
from nodewise.engines.arguments import Arguments, from_words, from_yaml, hide_passwords
from nodewise.engines.config_draft import NOT_CARRIED, Draft, Unknowable
from nodewise.engines.hf_trainer.sharding import read_accelerate
from nodewise.engines.importer.cluster import Site
from nodewise.engines.importer.draft_review import Review, review_draft
from nodewise.engines.importer.engine_choice import choose_engine
from nodewise.engines.importer.find_command import READERS, NoTraining, Training, no_training
from nodewise.engines.importer.forks import review_fork, spell_out
from nodewise.engines.importer.older_defaults import read_with_older_defaults
from nodewise.engines.importer.page import Page
from nodewise.engines.importer.page_findings import page_findings
from nodewise.engines.importer.page_hosts import Hosts
from nodewise.engines.importer.page_yaml import find_yaml
from nodewise.engines.importer.shell.paste import Paste
from nodewise.engines.importer.shell.script import Script
from nodewise.engines.importer.world_size import Size
from nodewise.engines.lora_arguments import review_reference
from nodewise.engines.megatron_lm import from_args, pai
from nodewise.engines.word import Word
from nodewise.errors import UserError

_LARGEST_FILE = 2**20
_YAML = (".yaml", ".yml")
_SETTINGS = (*_YAML, ".json")
_HYDRAS_FLAGS = {"-cn": "--config-name", "-cp": "--config-path", "-cd": "--config-dir"}
_EMPTY_DEFAULT = re.compile(r"""\$\{(\w+):?-(""|'')?\}""")


@dataclass(frozen=True)
class Imported:
    framework: str
    # By dotted key, in the schema's order.
    values: dict[str, Any]
    findings: list[Finding]
    # For each flag, variable and Slurm option: its key, or why it has none.
    fates: dict[str, str]


def import_script(
    path: Path,
    review: Review,
    arguments: Sequence[str] = (),
    given: Mapping[str, str] = {},
    engine: str = "auto",
) -> Imported:
    text = _read(path)
    try:
        is_yaml = path.suffix.lower() in _SETTINGS
        framework, command, draft = (
            _from_yaml(text, path) if is_yaml else _from_script(text, path, arguments, given)
        )
        review_reference(draft)
        choose_engine(draft, framework, command, engine)
        if name := draft.values.get("name"):
            name = path.stem if str(name).startswith(FILL_IN) else name
            draft.derive("name", lambda: re.sub(r"[^\w.+-]+", "-", str(name)).strip("-.+") or None)
        review_draft(draft, review)
    except UserError as error:
        raise UserError(f"{path}: {str(error).removeprefix(f'{path}:').lstrip()}") from None
    except RecursionError:
        raise UserError(f"{path}: an argument's value nests too deeply.") from None
    passed = {f"engine.args.{n}": v for n, v in draft.values.get("engine.args", {}).items()}
    for key, value in (draft.values | passed).items():
        if str(value).startswith(FILL_IN):
            text = f"{key} is left for you to fill in{value.removeprefix(FILL_IN).rstrip('.')}."
            draft.findings.append(Finding("error", text, key, draft.lines.get(key, draft.line)))
    fates = _fates(draft)
    values = {key: draft.values[key] for key in KEYS if key in draft.values}
    return Imported(framework, values, in_order(draft.findings), fates)


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    if len(raw) > _LARGEST_FILE:
        raise UserError(f"{path} is over 1 MiB, which no launch script is.")
    # The shell reader takes `\r\r\n` for one line end. As two, it would break a continued line.
    return decode(raw, path, keep_line_ends=True)


def _from_yaml(text: str, path: Path) -> tuple[str, str, Draft]:
    draft = Draft(from_yaml(Word(text, 1), str(path)), 1, path.parent)
    signs = {
        "model_name_or_path": "llamafactory",
        "actor_rollout_ref.model.path": "verl",
        "model": "swift",
    }
    if (framework := next((f for key, f in signs.items() if key in draft.arguments), None)) is None:
        raise UserError(
            f"it has none of the keys {', '.join(signs)}. For ours, use nodewise review."
        )

    def devices() -> int:
        raise Unknowable("the file does not say; import the script that starts it")

    draft.derive("cluster.nodes", devices)
    draft.derive("cluster.devices_per_node", devices)
    command = "rlhf" if "rlhf_type" in draft.arguments else "sft"
    command = "verl.trainer.main_ppo" if framework == "verl" else command
    _read_arguments(draft, framework, command)
    return framework, command, draft


def _from_script(
    text: str, path: Path, arguments: Sequence[str], given: Mapping[str, str]
) -> tuple[str, str, Draft]:
    paste = Paste(text)
    try:
        page = Page(paste, arguments, given)
    except NoTraining:
        if _EMPTY_DEFAULT.search(text):
            # A check that exits for want of such a variable has hidden the job.
            return _from_script(_EMPTY_DEFAULT.sub(r"${\1}", text), path, arguments, given)
        if not (settings := find_yaml(paste)):
            raise
        framework, command, draft = _from_yaml(settings[0], path)
        draft.findings.append(_read_as_yaml(settings[1], "the trainer's settings"))
        return framework, command, draft
    hosts = Hosts(page)
    script, training = hosts.on_node(0)
    if training is None:
        raise no_training([script], "")
    try:
        later, second = hosts.on_node(1)
    except UserError:
        second = None
    # With Ray, only the first node starts the trainer.
    elsewhere = Size(later, second).ranks() if second else None
    draft = Draft({}, training.command.line, path.parent)
    draft.written = {name: content.text for name, content in script.files.items()}
    try:
        draft.arguments = _arguments(script, training, draft, paste)
    except UserError as error:
        lines = {each.command.line for each in page.others} - {training.command.line}
        more = f" Line {min(lines)} trains too; for that job, import it alone." if lines else ""
        raise UserError(f"{error}{more}") from None
    Site(script, training).read(draft, elsewhere)
    hosts.check(draft)
    framework, command = training.framework, training.entry.text
    _read_arguments(draft, framework, command)
    if any("accelerate" in word.text for word in training.launcher):
        options = from_words(training.launcher, "use_fsdp use_deepspeed multi_gpu")[0]
        read_accelerate(draft, {name: each.text for name, each in options.items()}, draft.line)
    if launcher := training.unknown_launcher:
        text = f"{launcher.text} is not run. Its flags may set the job's sizes, so compare them."
        draft.findings.append(Finding("warning", text, line=launcher.line))
    draft.findings += page_findings(page, script, training)
    draft.findings += hosts.unapplied(script, training, draft.values.get("cluster.nodes"))
    _review_inherited_nodes(draft, script, paste)
    _review_logged_ranks(draft, paste)
    for other in page.others:
        if other.texts != page.training.texts and not _only_evaluates(other):
            # The same line runs again in a loop.
            way = "matrix" if other.command.line == training.command.line else "stages"
            note = (
                f"this trains too, but only line {training.command.line} was imported. To have one"
                f" config for all, put what differs under `{way}`."
            )
            draft.findings.append(Finding("warning", note, line=other.command.line))
    return framework, command, draft


def _only_evaluates(training: Training) -> bool:
    flags = {text.partition("=")[0] for text in training.texts}
    is_all_flags = training.framework == "llamafactory" and "--stage" in flags
    return (
        is_all_flags and "--do_train" not in flags and bool(flags & {"--do_eval", "--do_predict"})
    )


def _read_arguments(draft: Draft, framework: str, command: str) -> None:
    hide_passwords(draft.arguments)
    review_fork(draft, framework, command)
    spell_out(draft, framework)
    read_with_older_defaults(draft, framework, command, READERS[framework])


def _read_as_yaml(lines: range, what: str) -> Finding:
    text = f"the keys on lines {lines[0]}-{lines[-1]} are taken to be all of {what}."
    return Finding("warning", text, line=lines[0])


def _review_inherited_nodes(draft: Draft, script: Script, paste: Paste) -> None:
    """Launchers take these from the environment, though the script may only print or test them."""
    if draft.values.get("cluster.nodes") != 1:
        return
    for line, row in enumerate(paste.rows, 1):
        found = re.match(r"[^#]*\$\{?(NNODES|NODE_RANK)\b(?!:?[-=])", row)
        if found and not {found[1], "NNODES"} & script.variables.keys():
            text = f"${found[1]} is expected, so there may be several nodes. Check cluster.nodes."
            draft.findings.append(Finding("warning", text, line=line))
            return


def _review_logged_ranks(draft: Draft, paste: Paste) -> None:
    """A posted command often lacks the variables that it ran with, but its log shows the ranks."""
    logged = [
        (int(rank), line)
        for line, row in enumerate(paste.written, 1)
        for rank in re.findall(r"(?i)\[rank ?(\d{1,6})\]", row)
    ]
    with contextlib.suppress(Unknowable):
        if logged and (highest := max(logged))[0] >= draft.world:
            text = (
                f"the log shows rank {highest[0]}, but the command starts only {draft.world}. Check"
                " the cluster's size, and train.global_batch_size, which may follow from it."
            )
            draft.findings.append(Finding("warning", text, line=highest[1]))


def _arguments(script: Script, training: Training, draft: Draft, paste: Paste) -> Arguments:
    if training.framework == "pai-megatron-patch":
        return pai.positional(training.entry, training.arguments)
    switches = from_args.SWITCHES if training.framework == "megatron-lm" else ""
    # A backslash with a space after it is left as a word within quotes.
    words = [word for word in training.arguments if word.text != "\\"]
    if caret := next((word for word in words if word.text == "^"), None):
        raise UserError(
            f"line {caret.line} goes on with ^, as a batch file does. Only bash is read, so end"
            " such lines with a backslash, and write variables as $NAME."
        )
    # Markdown's bold may end with the command. Within quotes it is the user's text.
    bold = words and re.fullmatch(r"(|\S*[^/*\s])\*\*", words[-1].text)
    if bold and paste.written[words[-1].line - 1].rstrip().endswith("**"):
        words[-1:] = [replace(words[-1], text=bold[1])] * bool(bold[1])
    if training.framework == "verl":
        words = [replace(word, text=_HYDRAS_FLAGS.get(word.text, word.text)) for word in words]
    found, loose = from_words(words, switches)
    if training.framework == "swift" and (named := found.pop("config", None)):
        loose.append(Word(str(named.value), named.line, named.unknown))
    # Further on, a stray JSON file is more likely DeepSpeed's, or data.
    files = [w for w in loose if w.text.endswith(_SETTINGS if w is words[0] else _YAML)]
    flags = [each for each in found.values() if each.written.startswith("--")]
    if training.framework == "llamafactory" and files and flags:
        text = (
            f"after a YAML file LLaMA-Factory takes only key=value, and refuses {flags[0].written}."
            " Here the flags override the file."
        )
        draft.findings.append(Finding("warning", text, line=flags[0].line))
    for word in loose:
        if word.text in script.files:
            found = from_yaml(script.files[word.text], word.text) | found
        elif _is_set_on_another_branch(word, script, "\n".join(paste.rows)):
            draft.findings.append(
                Finding("info", f"{word.text} is taken to be unset.", line=word.line)
            )
        elif word not in files:
            draft.gaps += word.unknown
            text = f"{word.text} belongs to no flag, and what it stands for is not carried over."
            text += " The trainer's defaults stand in for any flags in it." * bool(word.unknown)
            draft.findings.append(
                Finding("error" if word.unknown else "warning", text, line=word.line)
            )
        elif file := draft.local(word.text):
            found = from_yaml(Word(_read(file), word.line), str(file), has_lines=False) | found
        elif settings := find_yaml(paste, Path(word.text).name):
            found = from_yaml(Word(settings[0], 1), word.text) | found
            draft.findings.append(_read_as_yaml(settings[1], word.text))
        else:
            raise UserError(
                f"line {word.line}: its settings, {word.text}, are not here or beside the script."
                " Correct the path, or import that file itself."
            )
    return found


def _is_set_on_another_branch(word: Word, script: Script, source: str) -> bool:
    name = word.text.strip("${}")
    is_unset = word.unknown == (name,) and name not in script.variables
    return is_unset and bool(re.search(rf"(?m)^[^#\n]*\b{re.escape(name)}=", source))


def _fates(draft: Draft) -> dict[str, str]:
    fates = {name: fate for name, fate in draft.fates.items() if name.startswith(("$", "#"))}
    for name, argument in draft.arguments.items():
        fates[argument.written] = draft.fates.get(name, NOT_CARRIED)
        if name not in draft.fates and (argument.value is not None or argument.text):
            text = f"{argument.written} is not carried over, and may affect what is learned."
            draft.findings.append(Finding("warning", text, line=argument.line))
    return fates
