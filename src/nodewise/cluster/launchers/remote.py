"""Commands and copies on another host, over SSH."""

import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nodewise.core.process_signals import die_with_parent
from nodewise.errors import NodewiseError

_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=15", "ServerAliveCountMax=4")
# rsync's status for files that vanished while it ran, as pruned checkpoints do.
_VANISHED = 24


class HostUnreachable(NodewiseError):
    """A command on another host, or a copy to or from it, failed."""


@dataclass(frozen=True)
class RemoteHost:
    host: str
    ssh_args: Sequence[str]

    @property
    def _ssh(self) -> list[str]:
        # ssh takes an option's first value, so the user's go first.
        given = [word for text in self.ssh_args for word in shlex.split(text)]
        return ["ssh", *given, "-T", *(f"-o{option}" for option in _OPTIONS)]

    def command(self, *words: str | Path) -> list[str]:
        return [*self._ssh, "--", self.host, shlex.join(map(str, words))]

    def run_shell(self, script: str, *arguments: str | Path) -> str:
        """Runs a line of `sh`. Returns its last line of output, as login files may print others."""
        output = self._run(self.command("sh", "-c", f"{{ {script}; }} && echo", "sh", *arguments))
        return output.removesuffix("\n").rpartition("\n")[2]

    def push(self, paths: Sequence[Path], root: Path = Path("/"), to: Path = Path("/")) -> None:
        """Copies paths under `root` to the same place under `to`, and makes the folders there."""
        self.run_shell('mkdir -p "$@"', *{(to / path.relative_to(root)).parent for path in paths})
        sources = [f"{root}/./{path.relative_to(root)}" for path in paths]
        self._rsync("--relative", "--no-implied-dirs", *sources, f"{self._prefix}{to}")

    def pull(self, folder: Path, into: Path, *filters: str) -> None:
        """Makes the local folder `into` a mirror of the host's `folder`."""
        into.mkdir(parents=True, exist_ok=True)
        # rsync expands wildcards in a remote source itself.
        source = "".join(f"[{c}]" if c in "*?[" else c for c in str(folder))
        self._rsync("--delete", *filters, f"{self._prefix}{source}/", f"{into}/")

    @property
    def _prefix(self) -> str:
        user, at, name = self.host.rpartition("@")
        return f"{user}{at}[{name}]:" if ":" in name else f"{self.host}:"

    def _rsync(self, *arguments: str) -> None:
        shell = " ".join("'" + word.replace("'", "''") + "'" for word in self._ssh)
        options = ["--recursive", "--times", "--perms", "--copy-links", "-s", "--timeout=300"]
        self._run(["rsync", *options, "--rsh", shell, *arguments])

    def _run(self, arguments: list[str]) -> str:
        try:
            done = subprocess.run(
                arguments,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                check=False,
                preexec_fn=die_with_parent,
            )
        except FileNotFoundError:
            raise HostUnreachable(f"the SSH launcher needs {arguments[0]} on this host.") from None
        if done.returncode not in (0, _VANISHED):
            cause = " ".join(done.stderr.strip().splitlines()[-3:])
            raise HostUnreachable(f"{arguments[0]} to {self.host} failed: {cause}")
        return done.stdout
