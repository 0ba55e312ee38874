# What the paper recipes share. In each of them, a value marked `ours` is one that its paper does not give.
prompt: {instruction: "\nPut the final answer in \\boxed{}.", overlong_prompt: drop}  # ours
resources: {ranks: 8, zero: 3, activation_checkpointing: true, micro_batch_tokens: 16384, kv_cache_gb: 20}  # ours, for eight GPUs of 80 GB
