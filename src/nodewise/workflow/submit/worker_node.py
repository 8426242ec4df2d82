"""On a platform that runs the same command everywhere, what each node but the first does."""

import time

from nodewise.cluster.launchers.env import NodeRank, join_launch
from nodewise.errors import NodewiseError
from nodewise.workflow.jobs import liveness
from nodewise.workflow.jobs.status import has_finished, reported_error
from nodewise.workflow.plan.plan import Plan


def run_worker_node(plan: Plan, goal: str, node_rank: NodeRank) -> None:
    """Returns when the first node has reached the goal, and raises its error if it cannot."""
    run, patience = plan.folder, plan.run.config.cluster.join_timeout
    stale, last_seen = liveness.last_submission(run), time.monotonic()
    # What an earlier job left may look alive for a while, but it invites nobody.
    is_ours, trouble = False, None
    while not plan.is_done(goal):
        current, is_alive = liveness.last_submission(run), liveness.controller_of(run)
        if current and is_alive:
            is_new = not has_finished(current.folder, goal) and not reported_error(current.folder)
            is_ours = is_ours or is_new or current != stale
            trouble = join_launch(node_rank, current.folder) or trouble
            # After the launch, which may have lasted for days.
            last_seen = time.monotonic()
        if current and (is_ours or current != stale):
            if error := reported_error(current.folder):
                raise type(error)(f"{error}\nThis node {trouble}") if trouble else error
            if has_finished(current.folder, goal):
                return
        if time.monotonic() - last_seen > patience:
            raise NodewiseError(
                f"node {node_rank.rank} has seen no sign of the first node in {run.root} for"
                f" {patience:g} s (cluster.join_timeout). All nodes must share results_dir."
            )
        time.sleep(0.3)
