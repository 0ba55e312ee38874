description: "DeepSeek-R1: RL alone, a cold start and then RL, and the four stages. Each arm has 40 steps of RL in all."
recipe: _r1.yaml
seeds: 5
shared: [cold, data, examples]

arms:
  rl-alone: {}
  cold-then-rl: {set: {stages.rl.model: started}}
  four-stages: {set: {stages.rl: {model: tuned, steps: 20}}, against: cold-then-rl}

measures:
  accuracy: {stage: report, metric: rl.data.test.accuracy}
  length: {stage: report, metric: rl.data.test.mean_tokens}
