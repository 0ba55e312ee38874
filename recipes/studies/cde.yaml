description: "CDE: the actor's bonus crossed with the critic's, beside an entropy bonus and a count bonus."
recipe: _countdown.yaml
seeds: 5
shared: [cold, data]
set:  # every arm has the four heads, so that only the bonus differs
  stages.rl:
    prompts: 32
    samples: 4
    reward: {right: 1, wrong: -1}
    advantage: gae
    critic: {optimizer: {lr: 1.0e-3}, warmup: 4, heads: 4}

arms:
  ppo: {}
  # Log perplexity lies near the cap of 1/3 here, so at the paper's alpha of 1 many bonuses would be equal.
  actor: {set: {stages.rl.reward.perplexity: &actor {alpha: 0.5, schedule: staircase}}}
  critic: {set: {stages.rl.critic.bonus: {}}}
  both: {set: {stages.rl.reward.perplexity: *actor, stages.rl.critic.bonus: {}}}
  entropy: {set: {stages.rl.loss.entropy_bonus: 0.01}}
  count: {set: {stages.rl.reward.count: {}}}

measures:
  accuracy: {stage: report, metric: rl.data.test.accuracy}
  pass@4: {stage: report, metric: rl.data.test.pass_at_4}
  calibration: {stage: report, metric: rl.data.test.calibration_gap}
  entropy: {stage: rl, metric: surprisal, last: 5}

sizes:
  135m:
    description: "CDE on a pretrained model: does the perplexity bonus keep pass@k and calibration up under GRPO?"
    recipe: _stories.yaml
    seeds: 3
    set: {}
    arms:
      grpo: {}
      actor: {set: {stages.rl.reward.perplexity: *actor}}
    measures:
      pass@4: {stage: report, metric: rl.data.test.pass_at_4}
      calibration: {stage: report, metric: rl.data.test.calibration_gap}
      accuracy: {stage: report, metric: rl.data.test.accuracy}
      entropy: {stage: rl, metric: surprisal, last: 5}
