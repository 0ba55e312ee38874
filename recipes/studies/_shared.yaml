# What the studies' recipes share: a model of two layers, plain GRPO, and one protocol for the test.
prompt: {plain: "{question}=", think_padding: ""}
resources: {threads: 1, micro_batch_tokens: 4096}

stages:
  base: {kind: new_model, layers: 2, width: 64, window: 128}
  unseen: {kind: clean, problems: lessons, duplicates: keep, decontaminate_against: [data.test]}
  cold:
    kind: sft
    traces: unseen
    batch_size: 32
    optimizer: {lr: 5.0e-3, betas: [0.9, 0.98], warmup: 20, schedule: linear}
  rl:
    kind: rl
    model: cold
    problems: data
    steps: 30
    prompts: 16
    samples: 8
    optimizer: {lr: 3.0e-4}
    store_rollouts_every: 10
  report: {kind: evaluate, models: [rl], benchmarks: [data.test], samples: 4, temperature: 1}
