# For `benchmarks.sweep`. Add a config with `model.path` and `data.train`.
# On one GPU the default space is this batch's 8 divisors by the 3 kinds of recompute.
name: sweep-benchmark
model: {init: random}
data: {max_length: 2048}
train: {method: pretrain, global_batch_size: 40}
sweep: {trials: 3}
