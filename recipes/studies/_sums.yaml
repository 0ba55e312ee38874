# The cold start can keep a running total, but only a third of its lessons did so.
extends: _shared.yaml
stages:
  lessons: {kind: load, generate: {task: tasks/sums.py:problem, config: {show_steps: 0.33}}, count: 8000, seed: 1}
  data: {kind: load, generate: tasks/sums.py:problem, count: 1200, splits: {test: 200}}
  cold: {steps: 800}
  rl: {max_tokens: 16}
  report: {max_tokens: 16}

  # The same questions as `data`, with a wrong label on four in ten, and a teacher that can tell.
  noisy: {kind: load, generate: {task: tasks/sums.py:problem, config: {wrong_labels: 0.4}}, count: 1200, splits: {test: 200}}
  worked: {kind: load, generate: tasks/sums.py:problem, count: 4000, seed: 2}
  teacher: {kind: sft, model: cold, traces: worked, steps: 200, batch_size: 32, optimizer: {lr: 1.0e-3, schedule: linear}}
  checked: {kind: check_labels, models: [teacher], problems: noisy, samples: 4, max_tokens: 16}
