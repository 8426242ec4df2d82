# Qwen2-0.5B on Alpaca rows, on two hosts with no scheduler. Site: config/sites/two-hosts.yaml.
name: sft-qwen2
model: {path: Qwen/Qwen2-0.5B}
data: {train: data/alpaca_zh.json, max_length: 128}
train:
  steps: 1000
  # With one short sample for each device, communication outweighs compute. See nodewise plan.
  global_batch_size: 8
  lr: 1.0e-5
  min_lr: 1.0e-6
  warmup_steps: 10
  save_every: 100
parallel: {tensor: 2, recompute: selective}
cluster: {nodes: 2, devices_per_node: 4}
