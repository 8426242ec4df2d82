"""What the submitting host can find wrong with a sweep's pruning, seeds and kept model."""

from nodewise.core.specs.run import RunSpec
from nodewise.core.storage.run_folder import RunFolder
from nodewise.errors import UserError


def check_quality_keys(run: RunSpec) -> None:
    config, sweep = run.config, run.config.sweep
    if sweep.seeds and sweep.only_times:
        raise UserError("sweep.seeds repeats quality trials, but sweep.objective is throughput.")
    if sweep.seeds and "seed" in sweep.space:
        raise UserError("sweep.seeds already repeats each point. Take seed out of sweep.space.")
    if sweep.export and (sweep.only_times or not run.is_mcore):
        raise UserError(
            "sweep.export keeps a trained model, so it needs train.engine: mcore, and another"
            " sweep.objective than throughput."
        )
    losses = [name for name in sweep.objectives if name in config.method.loss_metrics]
    if losses and (key := next(filter(sweep.space.__contains__, config.method.loss_keys), None)):
        raise UserError(
            f"{key} changes what {losses[0]} measures, so that cannot rank its values. Set"
            " sweep.objective: eval/accuracy."
        )
    if not sweep.prune:
        return
    if sweep.objectives[0] == "throughput":
        raise UserError(
            "sweep.prune goes by validation curves, so throughput cannot be the first"
            " sweep.objective. A sweep on throughput alone ends slow trials without it."
        )
    if not run.is_mcore:
        raise UserError(
            f"sweep.prune goes by validation curves, which the trials of the {config.train.engine}"
            " engine do not have. Leave it out, or use train.engine: mcore."
        )
    if not config.eval.every:
        raise UserError("sweep.prune goes by validations, so eval.every cannot be 0.")
    if "train.method" in sweep.space:
        raise UserError(
            "sweep.prune cannot compare the curves of different methods. Take train.method out of"
            " sweep.space, or do not prune."
        )


def check_variant(variant: RunSpec, run: RunSpec) -> None:
    """`variant` is the run with one choice of the swept model and data."""
    config, study = variant.config, RunFolder(run.folder).sweep.root
    for model in variant.models:
        if model.source.resolve().is_relative_to(study.resolve()):
            raise UserError(
                f"{model.source} is a result of the sweep `{config.name}`, which this one would"
                " replace. Give the new sweep another name."
            )
    if config.sweep.prune:
        check_validations(variant, "sweep.prune")


def check_validations(run: RunSpec, key: str) -> None:
    """Raises unless the run has validations that can rank its steps, as the setting `key` needs."""
    config = run.config
    if not run.validates:
        raise UserError(f"{key} goes by validations, so data.valid_share cannot be 0.")
    if not config.eval.every:
        raise UserError(f"{key} goes by validations, so eval.every cannot be 0.")
    if config.sampling and not config.rollouts:
        raise UserError(
            f"{key} goes by the loss on given answers, and this run learns on its own."
            " Leave it out."
        )
    if config.method.generates and not config.eval_tokens:
        raise UserError(f"{key} goes by the validation reward, so eval.max_new_tokens cannot be 0.")
