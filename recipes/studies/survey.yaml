description: "Dense rewards before binary ones, composition by RL or by SFT, the edge of competence, and dialogue traces."
recipe: _strings.yaml
seeds: 5
shared: [cold, data, triples, examples, easy, edge, hard]

arms:
  binary: {recipe: _mystery.yaml}
  dense-then-binary: {recipe: _mystery.yaml, set: {stages.rl.reward.dense_until: 60}}

  rejection-sft:
    set: {stages.report: {models: [tuned], benchmarks: [data.test, triples]}}
    measures: {accuracy: {metric: tuned.data.test.accuracy}, triples: {metric: tuned.triples.accuracy}}
    against: null
  rl: {set: {stages.report.benchmarks: [data.test, triples]}, against: rejection-sft}

  edge: {set: {stages.rl.problems: edge}, against: null}
  easy: {set: {stages.rl.problems: easy}, against: edge}
  hard: {set: {stages.rl.problems: hard}, against: edge}

  monologue: {recipe: _voices.yaml, against: null}
  dialogue: {recipe: _voices.yaml, set: {stages.voiced.generate.config.dialogue: 1}, against: monologue}

measures:
  accuracy: {stage: report, metric: rl.data.test.accuracy}
  triples: {stage: report, metric: rl.triples.accuracy, arms: [rejection-sft, rl]}
  letters: {stage: report, metric: rl.data.test.partial_credit, arms: [binary, dense-then-binary]}
