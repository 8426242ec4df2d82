"""Brings a run's results home from the first host, where that has a disk of its own."""

from pathlib import Path

from nodewise.cluster.launchers.remote import HostUnreachable, RemoteHost
from nodewise.core.specs.run import RunSpec
from nodewise.core.storage.files import link_or_copy, read_json, staged_folder
from nodewise.core.storage.run_folder import RunFolder
from nodewise.models.checkpoints import folders


def copy_back_leftovers(run: RunSpec) -> list[str]:
    """What an earlier launch could not bring home, and the next would delete. Returns warnings."""
    home, cluster, warnings = RunFolder(run.folder), run.config.cluster, []
    if (host := read_json(home.copy_back_pending)) is None:
        return []
    remote = RemoteHost(host, cluster.ssh_args)
    try:
        if remote.run_shell('[ ! -d "$1" ] || printf yes', home.remote_folder):
            copy_back_results(remote, run)
    except HostUnreachable as error:
        if host in cluster.hosts[: cluster.nodes]:
            raise
        warnings.append(
            f"Warning: going on without what {host} holds in {home.remote_folder}: {error}"
        )
    home.copy_back_pending.unlink()
    return warnings


def copy_back_results(remote: RemoteHost, run: RunSpec) -> None:
    """The run's folder only ever gains whole results, as if the ranks wrote there themselves."""
    try:
        _gather(remote, RunFolder(run.folder), run.config.train.keep_checkpoints)
    except OSError as error:
        raise HostUnreachable(f"cannot store the results from {remote.host}: {error}") from None


def _gather(remote: RemoteHost, home: RunFolder, keep: int) -> None:
    copy = RunFolder(home.copied_back)
    unfinished = ("--exclude=.*.partial", "--exclude=.*.json.*", "--exclude=.*.jsonl.*")
    remote.pull(home.remote_folder, copy.root, *unfinished)
    # Once more for the small files, so that they are no older than any checkpoint.
    remote.pull(home.remote_folder, copy.root, *unfinished, "--exclude=iter_*", "--exclude=/export")
    small = [copy.provenance, copy.metrics, copy.completions, copy.links]
    small += [*copy.eval.glob("*.jsonl"), *copy.eval.glob("*.json")]
    for path in [*small, *(copy.checkpoints / folders.ASSETS).glob("*")]:
        _link(path, home.root / path.relative_to(copy.root))

    step = folders.last_whole_step(copy.checkpoints)
    if step > folders.last_whole_step(home.checkpoints):
        _link_folder(*(folders.iteration_folder(f.checkpoints, step) for f in (copy, home)))
        folders.point_tracker(home.checkpoints, step)
    # The first host has pruned only what a good step has since replaced.
    there = folders.saved_steps(copy.checkpoints)
    if step and len(there) <= keep:
        folders.prune(home.checkpoints, keep)
    if copy.export.exists() and not home.export.exists():
        _link_folder(copy.export, home.export)


def _link(source: Path, target: Path) -> None:
    """rsync replaces a file and never writes into it, so both folders can hold the same one."""
    if source.exists() and not (target.exists() and source.samefile(target)):
        link_or_copy(source, target)


def _link_folder(source: Path, target: Path) -> None:
    with staged_folder(target) as folder:
        for file in source.iterdir():
            _link(file, folder / file.name)
