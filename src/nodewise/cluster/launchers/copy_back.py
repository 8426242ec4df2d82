"""Copies a run's results back from the first host, if that does not share this host's disk."""

from pathlib import Path

from nodewise.cluster.launchers.remote import HostUnreachable, RemoteHost
from nodewise.core.retention import spared_steps
from nodewise.core.specs.run import RunSpec
from nodewise.core.specs.validations import Validations
from nodewise.core.storage.files import link_or_copy, read_json, staged_folder
from nodewise.core.storage.run_folder import RunFolder
from nodewise.models.checkpoints import folders


def copy_back_leftovers(run: RunSpec) -> list[str]:
    """Copies what an earlier launch left behind, which the next would delete. Returns warnings."""
    local, cluster, warnings = RunFolder(run.folder), run.config.cluster, []
    if (host := read_json(local.copy_back_pending)) is None:
        return []
    remote, has_results = RemoteHost(host, cluster.ssh_args), ""
    try:
        if has_results := remote.run_shell('[ ! -d "$1" ] || printf yes', local.remote_folder):
            copy_back_results(remote, run)
    except HostUnreachable as error:
        if host in cluster.hosts[: cluster.nodes]:
            raise (not_copied_back(host, error) if has_results else error) from None
        warnings.append(
            f"Warning: going on without what {host} holds in {local.remote_folder}: {error}"
        )
    local.copy_back_pending.unlink()
    return warnings


def not_copied_back(host: str, error: HostUnreachable) -> HostUnreachable:
    """The error for a copy that no later one of this command will make up for."""
    return HostUnreachable(
        f"the newest results are on {host} only, and the same command will fetch them: {error}"
    )


def copy_back_results(remote: RemoteHost, run: RunSpec) -> None:
    """Adds only complete results to the run folder, as if the ranks wrote there themselves."""
    try:
        _copy_back(remote, run)
    except OSError as error:
        raise HostUnreachable(f"cannot store the results from {remote.host}: {error}") from None


def _copy_back(remote: RemoteHost, run: RunSpec) -> None:
    local = RunFolder(run.folder)
    copy = RunFolder(local.copied_back)
    unfinished = ("--exclude=.*.partial", "--exclude=.*.json.*", "--exclude=.*.jsonl.*")
    remote.pull(local.remote_folder, copy.root, *unfinished)
    # A second pass copies the small files again, so that they are no older than any checkpoint.
    remote.pull(
        local.remote_folder, copy.root, *unfinished, "--exclude=iter_*", "--exclude=/export"
    )
    small = [copy.provenance, copy.metrics, copy.completions, copy.links]
    small += [*copy.eval.glob("*.jsonl"), *copy.eval.glob("*.json")]
    for path in [*small, *(copy.checkpoints / folders.ASSETS).rglob("*")]:
        _link(path, local.root / path.relative_to(copy.root))

    newest, there = (
        folders.last_whole_step(local.checkpoints),
        folders.saved_steps(copy.checkpoints),
    )
    for step in there:
        source, target = (folders.iteration_folder(f.checkpoints, step) for f in (copy, local))
        if step > newest and folders.is_whole(source):
            _link_folder(source, target)
            folders.point_tracker(local.checkpoints, step)
    if folders.last_whole_step(copy.checkpoints):
        _prune_as_there(run, there)
    if copy.export.exists() and not local.export.exists():
        if copy.adapter.exists() and not local.adapter.exists():
            _link_folder(copy.adapter, local.adapter)
        _link_folder(copy.export, local.export)


def _prune_as_there(run: RunSpec, there: list[int]) -> None:
    """The first host prunes a checkpoint only once a good step has replaced it, so follow it."""
    local, keep = RunFolder(run.folder), run.config.train.keep_checkpoints
    if len(here := folders.saved_steps(local.checkpoints)) <= keep:
        return
    state = read_json(local.state, {})
    changed_after, steps = state.get("evaluation_changed_after", 0), state.get("steps", here[-1])
    validations = Validations.read(run.config, local.metrics, here[-1], changed_after)
    if spared_steps(run, steps, validations, there).issuperset(there[:-keep]):
        folders.prune(local.checkpoints, keep, spared_steps(run, steps, validations, here))


def _link(source: Path, target: Path) -> None:
    """rsync replaces a file and never writes into it, so both folders can hold the same one."""
    if source.is_file() and not (target.exists() and source.samefile(target)):
        link_or_copy(source, target)


def _link_folder(source: Path, target: Path) -> None:
    with staged_folder(target) as folder:
        for file in source.rglob("*"):
            _link(file, folder / file.relative_to(source))
