"""Tasks that generate explanations and silver labels."""

from collections.abc import Sequence
from functools import partial

from explora.core.example import Example, Exemplars
from explora.evaluation.model_roles import ModelRoles
from explora.experiment.experiment import ExemplarCandidates, Experiment
from explora.experiment.previous_state import PreviousState
from explora.explanations import generation, optimization
from explora.explanations.optimization import ExplanationVariants, PseudoLabelResult, StageSizes
from explora.prompt.template import PromptTemplate
from explora.tasks.execution import run_metered_task
from explora.tasks.reporting import log_progress


def prepare_candidates(
    experiment: Experiment, model_roles: ModelRoles, previous_state: PreviousState
) -> ExemplarCandidates:
    """Return the exemplar candidates, with the teacher's rationales if the task needs those."""
    if not experiment.config.task.needs_generated_rationales:
        return ExemplarCandidates.from_experiment(experiment)
    teacher = model_roles.teacher_evaluator
    teacher.unload_other_models()
    candidates = run_metered_task(
        "write-rationales",
        partial(generation.generate_rationales, experiment, model_roles, previous_state.published),
        model_roles.usage_tracker,
    )
    rationale_count = sum(bool(candidate.rationale_model) for candidate in candidates.rows)
    log_progress(f"{teacher.model.spec.name} wrote rationales for {rationale_count} candidates")
    model_roles.search_evaluator.unload_other_models()
    return candidates


def run_variant_generation(
    experiment: Experiment, model_roles: ModelRoles, exemplars: Exemplars, stage_sizes: StageSizes
) -> ExplanationVariants:
    """Sample alternative explanations for each of `exemplars` from the teacher."""
    sample_count = stage_sizes.sample_count
    variants_by_exemplar = run_metered_task(
        "write-variants",
        partial(generation.generate_variants, experiment, model_roles, exemplars, sample_count),
        model_roles.usage_tracker,
    )
    new_variant_counts = (len(variants) - 1 for variants in variants_by_exemplar)
    log_progress(f"New explanations: {', '.join(map(str, new_variant_counts))}")
    model_roles.search_evaluator.unload_other_models()
    return ExplanationVariants(variants_by_exemplar, sample_count * len(exemplars))


def run_pseudo_labeling(
    experiment: Experiment,
    model_roles: ModelRoles,
    template: PromptTemplate,
    variants: ExplanationVariants,
    questions: Sequence[Example],
    stage_sizes: StageSizes,
) -> PseudoLabelResult:
    """Give `questions` silver labels by the search model's majority vote."""
    label_questions = partial(
        optimization.run_pseudo_labeling,
        experiment,
        template,
        model_roles.search_evaluator,
        variants,
        questions,
        stage_sizes,
    )
    pseudo_labels = run_metered_task("label", label_questions, model_roles.usage_tracker)
    log_progress(f"Silver labels for {len(pseudo_labels.examples)} questions")
    return pseudo_labels
