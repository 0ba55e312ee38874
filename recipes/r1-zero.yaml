name: r1-zero
description: "DeepSeek-R1-Zero: GRPO straight from a base model, rewarded for accuracy and format."
extends: _paper
model: deepseek-ai/DeepSeek-V3-Base
prompt:
  template: plain
  system: Reason inside <think> and </think>, and then give the answer.  # the wording is ours
resources: {ranks: 512}  # ours; no `resources` fit this model on 80 GB GPUs, so set `model` to a smaller one

stages:
  raw: {kind: load, source: agentica-org/DeepScaleR-Preview-Dataset}  # ours: the paper's problems are not public
  aime24: {kind: load, source: aime24}
  math500: {kind: load, source: math500}
  clean: {kind: clean, problems: raw, decontaminate_against: [aime24, math500], splits: {validation: 128}}  # the split is ours
  # The paper counts updates, and a step here is a rollout of 16. So its 10,400, 8,200 and 400 are 650, 513 and 25.
  rl:
    kind: rl
    problems: clean
    steps: 650
    prompts: 512
    samples: 16
    updates: 16
    temperature: 1
    max_tokens: 32768
    length_stages: [{step: 513, max_tokens: 65536}]
    reward: {format: {weight: 1}}  # the equal weights are ours
    loss: {clip_low: 0.2}  # ours
    reference: {kl: 0.001, reset_every: 25, reset_optimizer: false}
    optimizer: {lr: 3.0e-6}
    validation: {problems: clean.validation, every: 25}  # ours
    checkpoints: {every: 100, keep: 2}  # ours
  report: {kind: evaluate, models: [base, rl], benchmarks: [aime24, math500], samples: 16, temperature: 0.6, top_p: 0.95, max_tokens: 32768}  # the sampling is ours

sizes:
  tiny:
    extends: _tiny
    stages:
      rl: {prompts: 4, updates: 2, max_tokens: 16, length_stages: [{step: 5, max_tokens: 24}], reference: {reset_every: 3}}
