name: tiny
description: A from-scratch model learns that thinking pays. Offline, in a minute or two.
prompt: {plain: "{question}=", think_padding: ""}
seed: 0
resources: {threads: 1}  # a second thread does not help a model this small

stages:
  base: {kind: new_model, layers: 2, width: 64, window: 64}
  # The last digit of a sum of seven digits. This model can keep a running total, but cannot do the sum in one step.
  # Only some of the worked solutions show that total, so the cold start often guesses.
  raw:
    kind: load
    generate: {task: digit_sum, config: {digits: 7, largest: 5, show_steps: 0.35}}
    count: 6000
    splits: {test: 200}
  clean: {kind: clean, problems: raw, decontaminate_against: [raw.test], splits: {validation: 48, practice: 64}}
  cold:
    kind: sft
    traces: clean
    steps: 700
    batch_size: 32
    optimizer: {lr: 5.0e-3, betas: [0.9, 0.98], warmup: 20, schedule: linear}
  picked: {kind: rejection_sample, model: cold, problems: clean.practice, samples: 4, temperature: 1, max_tokens: 20}
  tuned: {kind: sft, model: cold, traces: picked, steps: 4, batch_size: 16, optimizer: {lr: 1.0e-4}}
  rl:
    kind: rl
    model: tuned
    problems: clean
    steps: 30
    prompts: 16
    samples: 8
    max_tokens: 20
    optimizer: {lr: 3.0e-4}
    reference: {kl: 0.001, reset_every: 10}
    validation: {problems: clean.validation, every: 5}
    checkpoints: {every: 10}
  long: {kind: extend_context, model: rl, factor: 1.5}
  report: {kind: evaluate, models: [base, cold, tuned, rl, long], benchmarks: [raw.test], samples: 4, max_tokens: 20}
