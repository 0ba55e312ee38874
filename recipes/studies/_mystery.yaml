# `?` now means something, and the model's first attempts never get all five letters.
extends: _strings.yaml
stages:
  data: {kind: load, generate: tasks/strings.py:mystery, count: 1200, splits: {test: 200}, replace: true}
  rl: {steps: 100, max_tokens: 10, optimizer: {lr: 1.0e-3}}
