# The studies' `135m` size: a pretrained model, word problems, and solutions with many harmless wordings.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompt: {system: ""}  # the template's own would add 20 tokens to every prompt
resources: {threads: 1, precision: fp32}

stages:
  lessons: {kind: load, generate: tasks/stories.py:problem, count: 400, seed: 1}
  data: {kind: load, generate: tasks/stories.py:problem, count: 440, splits: {test: 40}}
  unseen: {kind: clean, problems: lessons, duplicates: keep, decontaminate_against: [data.test]}
  cold:
    kind: sft
    traces: unseen
    steps: 30
    batch_size: 6
    optimizer: {lr: 1.0e-4, warmup: 3, schedule: linear}
    checkpoints: {resume_seconds: 600}
  rl:
    kind: rl
    model: cold
    problems: data
    steps: 16
    prompts: 4
    samples: 6
    max_tokens: 40
    reward: {right: 1, wrong: -1}
    loss: {reduce: token}
    optimizer: {lr: 1.0e-5}
    checkpoints: {resume_seconds: 600}
  report: {kind: evaluate, models: [rl], benchmarks: [data.test], samples: 4, temperature: 1, max_tokens: 40}
