# GRPO of Qwen3-8B on verl's GSM8K rows, on 2 x 16 NPUs. Site: config/sites/ascend.yaml.
name: grpo-qwen3
model: {path: Qwen/Qwen3-8B}
data: {train: data/gsm8k/train.parquet, valid: data/gsm8k/test.parquet, max_length: 512}
train:
  method: grpo
  epochs: 15
  # 256 prompts for each node. Generation lasts as long as its longest answer, however few answers
  # a device has.
  global_batch_size: 512
  micro_batch_size: 4
  lr: 1.0e-6
  schedule: constant
  save_every: 5
parallel: {tensor: 2, recompute: full}
cluster: {nodes: 2, devices_per_node: 16}
grpo:
  group_size: 5
  mini_batch_size: 64
  max_new_tokens: 1024
  kl_coef: 0.001
  offload_reference: true
  rewards: [gsm8k]
eval: {every: 5}
