name: cde-grpo
description: "CDE: GRPO with a bonus for responses that surprise the model."
extends: _cde

stages:
  rl:
    prompts: 256
    samples: 8
    reward:
      # The other schedules are constant, linear and cosine. Their shapes, the weight and the point of the drop are ours.
      perplexity: {weight: 1, kappa: 3, alpha: 1, schedule: staircase, drop_at: 0.5}
      # For the SimHash baseline, write this in its place. Its values are ours.
      # count: {weight: 0.1, bits: 16}
