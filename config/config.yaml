# The demo: teach a small model to rewrite dates as YYYY-MM-DD. It runs when no config is given.
name: demo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: demo:train
  valid: demo:valid
  max_length: 64
train:
  steps: 20
  global_batch_size: 8
  micro_batch_size: 8
  lr: 2.0e-4
  warmup_steps: 2
eval:
  max_samples: 100
  max_new_tokens: 16
  batch_size: 50
  every: 0
