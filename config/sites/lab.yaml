# The cluster that scripts/slurm-lab starts. Its GPUs are only names, so the ranks use the CPU.
cluster:
  partition: gpu
  cpu_partition: cpu
  account: proj
  qos: high
  accelerator: cpu
  gres: gpu:2
  cpus_per_node: 1
