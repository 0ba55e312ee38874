name: quickstart
description: SmolLM2-135M learns to think through word problems, on a laptop CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: {system: ""}  # the template's own would add 20 tokens to every prompt
seed: 0

stages:
  # Some worked solutions show their steps, and more only answer. The later stages choose between the two habits.
  raw:
    kind: load
    generate: {task: running_total, config: {changes: 2, largest: 5, show_steps: 0.4}}
    count: 600
    splits: {test: 100}
  clean: {kind: clean, problems: raw, decontaminate_against: [raw.test], splits: {practice: 48}}
  cold:
    kind: sft
    traces: clean
    steps: 30
    batch_size: 6
    optimizer: {lr: 1.0e-4, warmup: 3, schedule: linear}
  picked: {kind: rejection_sample, model: cold, problems: clean.practice, samples: 3, keep: 1, max_tokens: 48}
  tuned:
    kind: sft
    model: cold
    traces: picked
    steps: 2
    batch_size: 6
    optimizer: {lr: 5.0e-6}  # a gentle push, so that RL has something left to choose
  rl:
    kind: rl
    model: tuned
    problems: clean
    steps: 10
    prompts: 4
    samples: 6
    max_tokens: 48
    optimizer: {lr: 1.0e-5}
    reference: {kl: 0.001, reset_every: 5}
  long: {kind: extend_context, model: rl, factor: 1.5}
  # The base model answers in prose, so it needs the room. A right answer in its own format counts.
  report: {kind: evaluate, models: [base, cold, tuned, rl, long], benchmarks: [raw.test], temperature: 0.7, max_tokens: 256}
