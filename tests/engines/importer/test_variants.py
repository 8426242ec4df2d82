"""Other launchers, older spellings and flags that change nothing."""

import pytest

from nodewise.errors import UserError
from tests.engines.importer.outcome import messages
from tests.engines.importer.short_jobs import FACTORY, MEGATRON

SWIFT = "swift sft --model /m/last --dataset d --train_type full --max_length 8"
VERL = "python -m verl.trainer.main_ppo actor_rollout_ref.model.path=m"
GRPO = f"{VERL} algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=4"


@pytest.mark.parametrize(
    ("script", "size"),
    [
        (f"deepspeed --hostfile h --include a:0,1@b:0,1@c:2,3 {FACTORY}", (3, 2)),
        (f"deepspeed --include a:0,1@b:0 {FACTORY}", (2, None)),
        (f"deepspeed --hostfile h --num_gpus 8 {FACTORY}", (None, 8)),
        (f"accelerate launch --num_machines 2 --num_processes 8 {FACTORY}", (2, 4)),
        (f"CUDA_VISIBLE_DEVICES=0,1,2 accelerate launch --num_processes 2 {FACTORY}", (1, 2)),
        (f"accelerate launch --config_file a.yaml {FACTORY}", (None, None)),
        (f"python -m torch.distributed.run --nnodes=3 --nproc_per_node=2 {FACTORY}", (3, 2)),
        (f"python -m torch.distributed.launch --nnodes 3 --nproc_per_node 2 {MEGATRON}", (3, 2)),
        (f"torchrun --master_addr=$HEAD --nnodes=3 --nproc_per_node=2 {MEGATRON}", (3, 2)),
        (f"torchrun $OPTIONS {MEGATRON}", (None, None)),
        (f"torchrun --nproc_per_node=2 $ENTRY {MEGATRON.partition(' ')[2]}", (1, 2)),
        (f"mpirun -np 16 -npernode 8 python {MEGATRON}", (2, 8)),
        (f"mpirun -np 16 --hostfile h python {MEGATRON}", (None, None)),
        (f"#SBATCH -N 2\n#SBATCH -n 8\nsrun python {MEGATRON}", (2, 4)),
        (
            f"#SBATCH -w a,b\n#SBATCH --gres=gpu:4\nsrun torchrun --nproc-per-node=gpu {MEGATRON}",
            (None, 4),
        ),
        (f"#SBATCH -N 2\n#SBATCH --gpus=8\nsrun torchrun --nproc_per_node gpu {MEGATRON}", (2, 4)),
        (f"CUDA_VISIBLE_DEVICES=0,1, torchrun --nproc_per_node gpu {FACTORY}", (1, 2)),
    ],
)
def test_nodes_and_ranks_are_right_or_left_to_fill_in(script, size, imported):
    found = imported(script)
    counts = (found.values[f"cluster.{key}"] for key in ("nodes", "devices_per_node"))
    assert tuple(None if "FILL-IN" in str(count) else count for count in counts) == size
    assert "may affect" not in messages(found)


def test_abbreviated_and_blank_slurm_options(imported):
    values = imported(f"#SBATCH --out=x\n#SBATCH --part=a\n#SBATCH --qos==\n{SWIFT}").values
    assert values["cluster.partition"] == "a"
    assert not {"cluster.sbatch_args", "cluster.qos"} & values.keys()


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ("--mem=0 --gres=gpu:a100-80g:1", {"mem": "0", "gres": "gpu:a100-80g:1"}),
        (
            "--mem-per-cpu 4G --gpus-per-node=h100:1 -C ib",
            {"sbatch_args": ["--mem-per-cpu=4G", "--gpus-per-node=h100:1", "--constraint=ib"]},
        ),
        (
            "--mem-per-gpu=9G --mem=8G --gpus-per-node=1 --gres=gpu:1",
            {"mem": "8G", "gres": "gpu:1"},
        ),
    ],
)
def test_a_sites_way_to_ask_for_memory_and_gpus_is_kept(options, keys, imported):
    values = imported(f"#SBATCH {options}\n{SWIFT}").values
    found = {key: values.get(f"cluster.{key}") for key in ("mem", "gres", "sbatch_args")}
    assert {key: value for key, value in found.items() if value} == keys


def test_the_batch_size_of_ms_swift_2(imported):
    found = imported(f"NPROC_PER_NODE=2 {SWIFT} --batch_size 3 --gradient_accumulation_steps 5")
    assert found.values["train.global_batch_size"] == 30


def test_one_rank_on_several_devices(imported):
    assert "one rank has all 2 devices" in messages(imported(f"CUDA_VISIBLE_DEVICES=0,1 {SWIFT}"))


def test_an_unknown_word_after_a_switch_is_not_its_value(imported):
    assert "$MORE belongs to no flag" in messages(imported(f"torchrun {MEGATRON} --bf16 $MORE"))


def test_ppo_needs_no_group(imported):
    assert "group_size is 1" not in messages(imported(VERL))


def test_a_flag_warns_only_with_a_value_that_matters(imported):
    quiet = f"{GRPO} data.shuffle=true actor_rollout_ref.rollout.val_kwargs.n=2"
    assert "may affect" not in messages(imported(quiet))
    assert "data.shuffle is not carried" in messages(imported(f"{GRPO} data.shuffle=false"))


def test_as_many_positional_arguments_in_another_order(imported):
    call = "sh run_mcore.sh dsw 7B 1 8 .1 0 8 8 bf16 1 1 1 true true true true false 9 t v m 9 1 o"
    with pytest.raises(UserError, match="`true` is no recompute setting"):
        imported(call)


def test_options_that_only_another_branch_sets_are_empty(imported):
    found = imported(f"if false; then MORE=--fp16; fi\ntorchrun {MEGATRON} --bf16 $MORE")
    assert "belongs to no flag" not in messages(found)


def test_condas_hook_stays_before_its_activation(imported):
    lines = ['eval "$(conda shell.bash hook)"', "conda activate a"]
    assert imported("\n".join([*lines, SWIFT])).values["cluster.setup"] == lines


@pytest.mark.parametrize(
    "start",
    [
        "srun -l --container-image /i/a.sqsh --container-mounts=/d:/d --no-container-mount-home",
        "#SBATCH --container-image=/i/a.sqsh\nD=/d\n"
        'srun --container-mounts "$D:$D" --no-container-mount-home --mpi=pmix',
    ],
)
def test_sruns_container_is_carried_over(start, imported):
    values = imported(f"{start} {SWIFT}").values
    assert values["cluster.srun_args"] == [
        *("--container-image=/i/a.sqsh", "--container-mounts=/d:/d", "--no-container-mount-home")
    ]
    assert not {"cluster.sbatch_args", "cluster.image"} & values.keys()


def test_a_container_that_is_not_known_is_left_to_fill_in(imported):
    values = imported(f"srun --container-image=$IMAGE {SWIFT}").values
    assert "FILL-IN: it depends on IMAGE" in values["cluster.srun_args"]
