"""Measure models on benchmarks, all under one protocol, and store every sample."""

from ..evaluation import accuracy
from ..evaluation.results import samples_file, write_samples, write_summary
from .base import Inputs, Metrics, Stage
from .benchmarking import Bench, BenchmarkConfig, name_metrics
from .context import Context


class EvaluateConfig(BenchmarkConfig):
    """Measure models on benchmarks, all under one protocol."""


def run(config: EvaluateConfig, inputs: Inputs, context: Context) -> Metrics:
    results, metrics = [], {}
    with Bench(config, inputs, context) as bench:
        for row, model in enumerate(config.models):
            for column, (benchmark, samples) in enumerate(bench.sample(model).items()):
                write_samples(samples, samples_file(context.out, row, column))
                curve = accuracy.pass_curve(samples, accuracy.default_ks(config.samples))
                headline = accuracy.headline(samples)
                results.append({**bench.describe(model, benchmark), "measures": {**headline, "pass_at_k": curve}})
                headline |= {f"pass_at_{point['k']}": point["accuracy"] for point in curve}
                metrics.setdefault(str(row), {})[str(column)] = headline
    write_summary(context.out, results)
    return metrics


STAGE = Stage(EvaluateConfig, run, makes="evaluation", holds="model", name_metrics=name_metrics)
