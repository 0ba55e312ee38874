# A positive control for UloRL's mask, on a task in which most tokens are near-certain and harmless.
extends: _shared.yaml
stages:
  lessons: {kind: load, generate: tasks/filler.py:problem, count: 8000, seed: 1}
  data: {kind: load, generate: tasks/filler.py:problem, count: 3000, splits: {test: 200}}
  cold: {steps: 300}
  rl:
    steps: 200
    max_tokens: 40
    loss: {reduce: token}
    verifier: &verifier {use: tasks/filler.py:is_lucky}
  report: {max_tokens: 40, verifier: *verifier}
