# GRPO of a vision-language model by ms-swift, on 8 x 8 GPUs. Site: config/sites/platform.yaml.
name: grpo-internvl
model: {path: OpenGVLab/InternVL2_5-8B}
data:
  train: data/pictures.jsonl # rows with messages, images and solution
  max_length: 4096
  system_prompt: >-
    Reason inside <think></think>, and then give the result inside <answer></answer>.
train:
  engine: swift
  method: grpo
  # 64 ranks x 2 answers x 16 gradient accumulation steps, in groups of 8. Groups of 7 would not
  # divide them.
  global_batch_size: 256
  micro_batch_size: 2
  lr: 1.0e-6
  keep_checkpoints: 10
parallel: {recompute: full}
cluster: {nodes: 8, devices_per_node: 8}
grpo:
  group_size: 8
  max_new_tokens: 512
  temperature: 0.9
  top_p: 0.9
  rewards: [math, format] # or your own, as file.py:function
engine:
  args:
    deepspeed: zero2
    # Every rank generates. With one GPU kept for vLLM, 63 would wait for it.
    use_vllm: true
    vllm_mode: colocate
    vllm_gpu_memory_utilization: 0.4
    dataloader_num_workers: 4
    log_completions: true
