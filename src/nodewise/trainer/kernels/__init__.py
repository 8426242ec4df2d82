"""The maths between the matrix products: in plain torch, and fused with Triton for GPUs."""
