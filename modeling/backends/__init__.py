"""Training back ends: plain torch, and DeepSpeed ZeRO."""
