"""An `OptimizerContext` for tests that run an optimizer without a flow."""

from contextlib import contextmanager

from explora.dataset.sources import fetch_all_sources
from explora.dataset.splits import build_dataset
from explora.engines.model import ModelManager
from explora.evaluation.model_roles import ModelRoles
from explora.evaluation.records import EvaluationTags
from explora.evaluation.run import Run
from explora.experiment.experiment import ExemplarCandidates, Experiment
from explora.optimizers import OptimizerContext
from explora.search.base import cluster_embeddings


@contextmanager
def open_optimizer_context(config):
    """Yield `(rounds, context)`, where `rounds` collects the items of each evaluated round."""
    with Run(config, ModelManager(config), "test") as run:
        experiment = Experiment(config, build_dataset(fetch_all_sources(config), config))
        model_roles = ModelRoles(run, experiment.dataset)
        rounds = []

        def evaluate_round(items):
            rounds.append(items)
            return model_roles.search_evaluator.evaluate(items, EvaluationTags("search"))

        context = OptimizerContext(
            experiment,
            model_roles,
            ExemplarCandidates.from_experiment(experiment),
            evaluate_round,
            lambda rows: experiment.embedder([row.text for row in rows]),
            lambda _, vectors, shot_count: cluster_embeddings(vectors, shot_count, 0),
        )
        yield rounds, context
