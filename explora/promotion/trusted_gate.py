"""The regression test of a new version on the rows that were trusted before its batch arrived."""

from explora.core.example import Example
from explora.evaluation.metrics import compute_paired_gains
from explora.experiment.incumbent import Incumbent, apply_current_config
from explora.promotion.batch_review import HeldBatch, hold_batch
from explora.promotion.context import PromotionContext
from explora.promotion.gate import (
    MIN_ANALYSIS_SIZE,
    NON_INFERIORITY_MARGIN,
    Gate,
    format_test_result,
    invert_test_result,
)
from explora.promotion.trusted_rows import Snapshot
from explora.prompt.prompt import PromptSpec, remove_exemplars

TRUSTED_GATE_ALPHA = 0.02


def find_trusted_regression(
    context: PromotionContext, incumbent: Incumbent, proposed_prompt: PromptSpec
) -> HeldBatch | None:
    """Hold the batch if `proposed_prompt` is shown to be worse on the rows of any snapshot.

    Its baseline is the version of that snapshot, so that small losses cannot add up. A prompt that
    loses nothing against `incumbent` is not held for the losses of earlier runs.
    """
    history = context.trust_history
    if not history.batch or incumbent.config_mismatch_reason:
        return None  # With a mismatch, `incumbent` may be impossible to send.
    if proposed_prompt == (current_prompt := _get_allowed_prompt(incumbent)):
        return None
    for snapshot in history.snapshots:
        baseline = current_prompt
        if snapshot is not history.snapshots[0]:
            baseline = _load_snapshot_prompt(context, snapshot) or current_prompt
        gate = Gate(_select_trusted_rows(context, snapshot))
        score_proposed, score_baseline = context.create_score_functions(proposed_prompt, baseline)
        test_result = invert_test_result(
            gate.check_superiority(score_baseline, score_proposed, TRUSTED_GATE_ALPHA)
        )
        is_worse = (
            not test_result["passed"] and (test_result["gain"] or 0) < -NON_INFERIORITY_MARGIN
        )
        if is_worse and _compute_gain(context, gate, proposed_prompt, current_prompt) < 0:
            version = context.previous_state.state.version
            if baseline is not current_prompt:
                version = snapshot.version
            evidence = (
                f"on trusted rows, the prompt that they lead to is worse than version {version} "
                f"({format_test_result(test_result)})"
            )
            disputes_answers = len(snapshot.relabeled_rows) > len(snapshot.new_rows)
            return hold_batch(history, snapshot, evidence, disputes_answers)
    return None


def _select_trusted_rows(context: PromotionContext, snapshot: Snapshot) -> list[Example]:
    """Return the snapshot's unchanged gate rows, and its validation rows if those are too few."""
    splits, trusted_rows = context.experiment.dataset.splits, set(snapshot.unchanged_rows)
    rows = [row for row in splits["gate"] if row in trusted_rows]
    if len(rows) < MIN_ANALYSIS_SIZE:
        rows += [row for row in splits["validation"] if row in trusted_rows][:MIN_ANALYSIS_SIZE]
    return rows


def _load_snapshot_prompt(context: PromotionContext, snapshot: Snapshot) -> PromptSpec | None:
    """Return the snapshot's version, or None if it is lost or the config asks for another."""
    if not (published := snapshot.version and context.registry.find_version(snapshot.version)):
        return None
    rebased = apply_current_config(
        context.experiment, context.model_roles, context.candidates, published
    )
    return None if rebased.config_mismatch_reason else _get_allowed_prompt(rebased)


def _get_allowed_prompt(incumbent: Incumbent) -> PromptSpec:
    if not incumbent.removed_exemplars:
        return incumbent.prompt
    return remove_exemplars(incumbent.prompt, incumbent.removed_exemplars)


def _compute_gain(
    context: PromotionContext, gate: Gate, prompt: PromptSpec, baseline: PromptSpec
) -> float:
    score_prompt, score_baseline = context.create_score_functions(prompt, baseline)
    results, baseline_results = score_prompt(gate.rows), score_baseline(gate.rows)
    rows = [row for row in results if row in baseline_results]
    return sum(
        compute_paired_gains(
            [results[row] for row in rows], [baseline_results[row] for row in rows]
        )
    )
