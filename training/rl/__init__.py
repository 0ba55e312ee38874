"""The one RL loop. Every method is a choice of its settings."""
