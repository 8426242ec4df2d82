"""A scaling study's points. Strong scaling keeps the batch; weak scaling keeps a device's share."""

from nodewise.analysis.study_records import Point
from nodewise.core.config.loader import with_values
from nodewise.core.config.schema import Config
from nodewise.core.specs.files import Spec
from nodewise.core.specs.run import RunSpec
from nodewise.engines.registry import check_layout
from nodewise.errors import UserError
from nodewise.workflow.plan.sweep_space import identity_of


class ScaleSpec(Spec):
    identity: str
    curves: dict[str, list[Point]]

    @property
    def points(self) -> list[Point]:
        """The curves share their first."""
        return [*self.curves["strong"], *self.curves["weak"][1:]]


def at_largest(config: Config) -> Config:
    """The study holds one allocation, of its most nodes, so that it waits in the queue once."""
    most = config.cluster.nodes
    counts = sorted({*config.scale.nodes} or {most, *(2**n for n in range(most.bit_length()))})
    if len(counts) < 2:
        raise UserError("scale needs at least two node counts, such as --nodes 1,2,4.")
    if isinstance(config.cluster.devices_per_node, list):
        raise UserError("scale needs equal nodes. Give cluster.devices_per_node as one number.")
    if config.parallel.auto:
        raise UserError(
            "scale keeps one layout. In place of parallel: auto, add a sweep's best.yaml."
        )
    return with_values(config, {"cluster.nodes": counts[-1], "scale.nodes": counts})


def plan_scale(run: RunSpec) -> ScaleSpec:
    config, counts = run.config, run.config.scale.nodes
    if config.cluster.launcher == "env":
        raise UserError(
            "a platform's job cannot leave nodes out. Run once at each size, under a name each,"
            " and compare the runs with nodewise explain."
        )
    keys = ["train.global_batch_size"]
    if config.updates_per_step > 1 and config.method.mini_batch_key:
        keys.append(config.method.mini_batch_key)

    def point(nodes: int, share: int) -> Point:
        return {"cluster.nodes": nodes} | {
            key: config.value(key) * share // counts[0] for key in keys
        }

    curves = {
        "strong": [point(nodes, counts[0]) for nodes in counts],
        "weak": [point(nodes, nodes) for nodes in counts],
    }
    spec = ScaleSpec(
        identity=identity_of(config, {"cluster.nodes"}, {"": run}, ["throughput"]), curves=curves
    )
    for each in spec.points:
        try:
            run_at(run, each)
        except UserError as error:
            raise UserError(f"on {each['cluster.nodes']} node(s), {error}") from None
    return spec


def run_at(run: RunSpec, point: Point) -> RunSpec:
    check_layout(found := run.model_copy(update={"config": with_values(run.config, point)}))
    return found
