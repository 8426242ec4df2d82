"""ms-swift and LLaMA-Factory, which both build on transformers' Trainer."""
