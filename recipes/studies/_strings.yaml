# The cold start knows each function alone, has seen a few pairs, and takes `?` for noise.
extends: _shared.yaml
stages:
  known: {kind: load, generate: {task: tasks/strings.py:problem, config: {depths: [85, 15]}}, count: 9000, seed: 1}
  noise: {kind: load, generate: {task: tasks/strings.py:mystery, config: {known: false}}, count: 1000, seed: 1}
  lessons: {kind: mix, problems: [known, noise]}
  data: {kind: load, generate: {task: tasks/strings.py:problem, config: {depths: [0, 1]}}, count: 1200, splits: {test: 200}}
  cold: {steps: 800}
  rl: {steps: 60, max_tokens: 32, verifier: &verifier {use: tasks/strings.py:letters_right}}
  report: {max_tokens: 32, verifier: *verifier}

  # Rejection sampling draws as many responses as RL does.
  picked: {kind: rejection_sample, model: cold, problems: data, samples: 8, temperature: 1, max_tokens: 32, verifier: *verifier}
  tuned: {kind: sft, model: cold, traces: picked, steps: 60, batch_size: 32, optimizer: {lr: 3.0e-4}}
  triples: {kind: load, generate: {task: tasks/strings.py:problem, config: {depths: [0, 0, 1]}}, count: 100}

  easy: &band {kind: filter_by_pass_rate, model: cold, problems: data, low: 0.6, high: 1, max_tokens: 32, verifier: *verifier}
  edge: {<<: *band, low: 0.1, high: 0.5}
  hard: {<<: *band, low: 0, high: 0}
