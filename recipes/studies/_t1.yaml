extends: _countdown.yaml
stages:
  rl:
    prompts: 8
    samples: 16
    temperature: 1.2
    reward: {bad_text: {ngram: 5, times: 3}}  # the same try three times, or a cut-off
    advantage: rloo
    loss: {kind: reinforce, entropy_bonus: 1.0e-3}
    reference: {kl: 2.0e-4, placement: reward, ema: 0.99}
  scaling:
    kind: inference_scaling
    models: [rl]
    benchmarks: [data.test]
    temperature: 1
    max_tokens: 48
    verifier: {use: tasks/countdown.py:reaches_target}
    budgets: [4, 9, 19, 39]  # one, two, four and eight tries
    conclusion_tokens: 4
    controls: [filler]
    filler: "."
