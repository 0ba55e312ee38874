"""Loading and saving models, prompts as tokens, generation engines and training back ends."""
