"""Where this installation's files are, and the copy of its code that jobs run.

The copy lets ranks use an interpreter that has no nodewise installed, and keeps a queued job safe
from an upgrade.
"""

import hashlib
import py_compile
import shutil
import subprocess
from pathlib import Path

from nodewise.core import entry_points
from nodewise.core.remembering import remembered
from nodewise.core.specs.files import Spec
from nodewise.core.storage.cache import build_once, fingerprint
from nodewise.core.versions import installed_version

_PACKAGE = Path(__file__).resolve().parents[2]
# Holds the Snakefile, `workflow/` and `config/`: inside a wheel, or else the checkout.
ROOT = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parents[1]
DEMO_CONFIG = ROOT / "config" / "config.yaml"
_NEVER_IN_A_JOB = {"cli", "importer"}


class Code(Spec):
    version: str
    commit: str | None
    # The folder to put on PYTHONPATH. It is named by its content.
    copy_in: Path
    # The module in that copy which leads a job. A plan of the first release names none.
    leader: str = entry_points.FIRST_LEADER


@remembered()
def describe_code(cache: Path) -> Code:
    version, commit, key = identify_installation()
    copy_in = cache / "code" / key
    return Code(version=version, commit=commit, copy_in=copy_in, leader=entry_points.LEADER)


def identify_installation() -> tuple[str, str | None, str]:
    """Its version, its commit, and the fingerprint of its files."""
    digests = {str(n): hashlib.sha256((_PACKAGE / n).read_bytes()).hexdigest() for n in _modules()}
    return installed_version("nodewise") or "unknown", _commit(), fingerprint(digests)


def copy_code(code: Code) -> None:
    def build(folder: Path) -> None:
        for name in _modules():
            (folder / "nodewise" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_PACKAGE / name, folder / "nodewise" / name)
            if name.suffix == ".py" and not _NEVER_IN_A_JOB & {*name.parts}:
                # Python runs the bytecode, so that must be there to be sealed. Tied to its source
                # by a hash and not by a time, it is never written again.
                by_hash = py_compile.PycInvalidationMode.CHECKED_HASH
                py_compile.compile(str(folder / "nodewise" / name), invalidation_mode=by_hash)

    build_once(code.copy_in, build)


def _modules() -> list[Path]:
    found = (*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.html"))
    return [path.relative_to(_PACKAGE) for path in found]


def _commit() -> str | None:
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(ROOT), "describe", "--always", "--dirty", "--abbrev=40"]
    return (
        subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None
    )
