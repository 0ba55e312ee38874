description: "ProRL's reference resets, and MiniMax-M1's CISPO with eight updates a rollout."
recipe: _countdown.yaml
seeds: 5
shared: [cold, data]

arms:
  no-kl: {set: {stages.rl: &prolonged {steps: 100, loss: {reduce: token}}}}
  fixed: {set: {stages.rl: {<<: *prolonged, reference: {kl: 0.1}}}}
  resets: {set: {stages.rl: {<<: *prolonged, reference: {kl: 0.1, reset_every: 20}}}}

  grpo: {set: {stages.rl: &off_policy {steps: 15, updates: 8}}, against: null}
  dapo:
    set: {stages.rl: {<<: *off_policy, dynamic_sampling: {}, loss: {clip_high: 0.28, reduce: token}}}
    against: grpo
    match: tokens
  cispo:
    set: {stages.rl: {<<: *off_policy, dynamic_sampling: {}, loss: {kind: cispo}}}
    against: grpo
    match: tokens

measures:
  accuracy: {stage: report, metric: rl.data.test.accuracy}
  pass@4: {stage: report, metric: rl.data.test.pass_at_4}
  entropy: {stage: rl, metric: surprisal, last: 5}
