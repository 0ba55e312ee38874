# The pretrained model has read monologues and dialogues alike. A short SFT on the same problems then picks one form.
extends: _countdown.yaml
stages:
  lessons: {generate: {config: {dialogue: 0.5}}}
  voiced: {kind: load, generate: {task: tasks/countdown.py:problem, config: {gives_up: 0.4}}, count: 1000, seed: 2}
  examples: {kind: clean, problems: voiced, duplicates: keep, decontaminate_against: [data.test]}
  primed: {kind: sft, model: cold, traces: examples, steps: 30, batch_size: 32, optimizer: {lr: 3.0e-4}}
  rl: {model: primed}
