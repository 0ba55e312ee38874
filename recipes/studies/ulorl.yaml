description: "UloRL: segment rollouts, masking of mastered tokens, and the cleaning of labels."
recipe: _sums.yaml
seeds: 5
shared: [cold, data, checked]
set: {stages.rl.loss.reduce: token}

arms:
  whole: {recipe: _countdown.yaml}
  sais: {recipe: _countdown.yaml, set: {stages.rl.segments: {count: 4, importance: sais}}, match: tokens}
  pois: {recipe: _countdown.yaml, set: {stages.rl.segments: {count: 4, importance: pois}}, match: tokens}

  mask-off: {set: {stages.rl.steps: 100}, against: null}
  mask-always: {set: {stages.rl: {steps: 100, loss: {mask_mastered: {target_entropy: null}}}}, against: mask-off}
  mask-dynamic: {set: {stages.rl: {steps: 100, loss: {mask_mastered: {target_entropy: 0.2}}}}, against: mask-off}

  noisy: {set: {stages.rl.problems: noisy}, against: null}
  cleaned: {set: {stages.rl.problems: checked}, against: noisy}
  true-labels: {against: noisy}

measures:
  accuracy: {stage: report, metric: rl.data.test.accuracy}
  # Mean surprisal estimates a response's mean entropy, which is what the mask compares with its target.
  entropy: {stage: rl, metric: surprisal, last: 10}

sizes:
  135m:
    description: "UloRL on a pretrained model: does entropy fall, rise and hold with masking off, always and dynamic?"
    recipe: _stories.yaml
    seeds: 3
    shared: [cold, data]
    arms:  # the target lies between the entropy of the cold start and that at which plain GRPO ends
      mask-off: {}
      mask-always: {set: {stages.rl.loss.mask_mastered: {target_entropy: null}}}
      mask-dynamic: {set: {stages.rl.loss.mask_mastered: {target_entropy: 0.32}}}
    measures:
      entropy: {stage: rl, metric: surprisal, last: 5}
      accuracy: {stage: report, metric: rl.data.test.accuracy}
      pass@4: {stage: report, metric: rl.data.test.pass_at_4}
  filler:
    description: "UloRL's mask on a toy task that suits it: does it work at all, and how long a run does it need?"
    recipe: _filler.yaml
    seeds: 3
    shared: [cold, data]
    set: {}
    arms:
      mask-off: {}
      mask-always: {set: {stages.rl.loss.mask_mastered: {target_entropy: null}}}
      mask-dynamic: {set: {stages.rl.loss.mask_mastered: {target_entropy: 0.1}}}
      short-off: {set: {stages.rl: &short {steps: 16, prompts: 4, samples: 6}}, against: null}  # as in `135m`
      short-always: {set: {stages.rl: *short, stages.rl.loss.mask_mastered: {target_entropy: null}}, against: short-off}
    measures:
      entropy: {stage: rl, metric: surprisal, last: 10}
      accuracy: {stage: rl, metric: accuracy, last: 10}
