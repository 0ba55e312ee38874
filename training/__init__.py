"""The SFT and RL loops and their maths."""
