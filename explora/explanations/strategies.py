"""The values of `explain.strategy`. The report imports this, so it must stay light."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExplainStrategy:
    """The components that a value of `explain.strategy` uses."""

    uses_shortlist: bool = True
    """If false, the adaptive search chooses among all combinations."""
    uses_one_shot_accuracy: bool = False
    likelihood_budget_fraction: float = 0
    """The maximum fraction of the budget that remains after labeling that OSLL may use."""

    @property
    def needs_likelihoods(self) -> bool:
        """Whether OSLL is the only proxy, so that the model must be able to score text."""
        return bool(self.likelihood_budget_fraction) and not self.uses_one_shot_accuracy


EXPLAIN_STRATEGIES = {
    "adaptive": ExplainStrategy(uses_shortlist=False),
    "naive": ExplainStrategy(),
    "osacc": ExplainStrategy(uses_one_shot_accuracy=True),
    "osll": ExplainStrategy(likelihood_budget_fraction=2 / 3),
    "ensemble": ExplainStrategy(uses_one_shot_accuracy=True, likelihood_budget_fraction=1 / 3),
}
