# The cold start searches at random, and often gives up. Lengths are long-tailed: a try takes five tokens.
extends: _shared.yaml
stages:
  base: {architecture: gpt2, config: {activation_function: gelu}}  # absolute positions let two layers find the numbers
  lessons: {kind: load, generate: {task: tasks/countdown.py:problem, config: {gives_up: 0.4}}, count: 20000, seed: 1}
  data: {kind: load, generate: tasks/countdown.py:problem, count: 1200, splits: {test: 200}}
  cold: {steps: 2000}
  rl: {steps: 40, max_tokens: 48, verifier: &verifier {use: tasks/countdown.py:reaches_target}}
  report: {max_tokens: 48, verifier: *verifier}
