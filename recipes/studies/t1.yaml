description: "T1: many samples a prompt at equal compute, a high temperature, a penalty on bad text, and thinking budgets."
recipe: _t1.yaml
seeds: 5
shared: [cold, data]

arms:
  t1: {description: "K = 16, temperature 1.2, with the penalty."}
  k4: {set: {stages.rl: {prompts: 32, samples: 4}}, match: tokens}
  k64: {set: {stages.rl: {prompts: 2, samples: 64}}, match: tokens}
  temperature-1: {set: {stages.rl.temperature: 1.0}, match: tokens}
  no-penalty: {set: {stages.rl.reward.bad_text: null}, match: tokens}

measures:
  accuracy: {stage: report, metric: rl.data.test.accuracy}
  truncated: {stage: report, metric: rl.data.test.truncated}
  repetition: {stage: rl, metric: repetition, last: 10}
  budget-4: {stage: scaling, metric: rl.data.test.scaling.0.accuracy, arms: [t1]}
  budget-9: {stage: scaling, metric: rl.data.test.scaling.1.accuracy, arms: [t1]}
  budget-19: {stage: scaling, metric: rl.data.test.scaling.2.accuracy, arms: [t1]}
  budget-39: {stage: scaling, metric: rl.data.test.scaling.3.accuracy, arms: [t1]}
  filler-39: {stage: scaling, metric: rl.data.test.scaling.3.filler.accuracy, arms: [t1]}

sizes:
  135m:
    description: "T1 on a pretrained model: does the penalty on bad text help at T1's temperature?"
    recipe: _stories.yaml
    seeds: 3
    set:  # T1's small KL term and entropy bonus are left out, as they would double the cost of a step
      stages.rl: {temperature: 1.2, advantage: rloo, reward: {wrong: 0}, loss: {kind: reinforce}}
    arms:
      no-penalty: {}
      penalty: {set: {stages.rl.reward.bad_text: {ngram: 5, times: 3}}}
    measures:
      accuracy: {stage: report, metric: rl.data.test.accuracy}
      truncated: {stage: rl, metric: truncated, last: 16}
