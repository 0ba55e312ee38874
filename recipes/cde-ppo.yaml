name: cde-ppo
description: "CDE: PPO with a bonus where the critic's heads disagree."
extends: _cde

stages:
  rl:
    prompts: 512
    samples: 4
    advantage: gae
    critic:
      optimizer: {lr: 1.0e-5}
      warmup: 10
      gamma: 1  # ours
      lam: 1  # ours
      heads: 4
      share: 1  # 0.5 for 8 or 16 heads
      bonus: {weight: 1, kappa: 3, alpha: 0.5}

sizes:
  tiny:
    stages:
      rl: {prompts: 16, critic: {optimizer: {lr: 1.0e-3}, warmup: 2}}
