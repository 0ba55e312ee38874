description: "RLSP: PPO on α · outcome − (1 − α) · C / length. Does repetition earn the length reward?"
recipe: _countdown.yaml
seeds: 5
shared: [cold, data]
set:
  stages.rl: {prompts: 128, samples: 1, advantage: gae, critic: {optimizer: {lr: 1.0e-3}, warmup: 4}}

arms:  # C is the length of the shortest response, so the term runs from −1 towards 0
  alpha-1: {}
  alpha-0.8: {set: {stages.rl.reward: {weight: 0.8, length: {weight: 0.2, scale: 11}}}}
  alpha-0: {set: {stages.rl.reward: {weight: 0, length: {weight: 1, scale: 11}}}}

measures:
  accuracy: {stage: report, metric: rl.data.test.accuracy}
  length: {stage: rl, metric: length, last: 5}
  repetition: {stage: rl, metric: repetition, last: 5}
  truncated: {stage: report, metric: rl.data.test.truncated}
