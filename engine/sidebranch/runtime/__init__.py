"""The engine, and each model's runner with its streams, CUDA graphs and KV memory. Both see only token ids."""
