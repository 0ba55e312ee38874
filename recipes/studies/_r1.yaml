# `cold` stands for the pretrained model here. R1's cold start is `started`: a few traces that never give up.
extends: _countdown.yaml
stages:
  readable: {kind: load, generate: tasks/countdown.py:problem, count: 160, seed: 2}
  examples: {kind: clean, problems: readable, duplicates: keep, decontaminate_against: [data.test]}
  started: {kind: sft, model: cold, traces: examples, epochs: 2, batch_size: 16, optimizer: {lr: 3.0e-4}}
  first:
    kind: rl
    model: started
    problems: data
    steps: 20
    prompts: 16
    max_tokens: 48
    optimizer: {lr: 3.0e-4}
    verifier: &verifier {use: tasks/countdown.py:reaches_target}
  picked: {kind: rejection_sample, model: first, problems: data, samples: 1, max_tokens: 48, verifier: *verifier}
  tuned: {kind: sft, model: cold, traces: picked, epochs: 2, batch_size: 16, optimizer: {lr: 3.0e-4}}
