"""Pure, seeded ask-and-tell searches that spend a budget of model calls on exemplar subsets."""

from explora.search.adaptive import AdaptiveSearch
from explora.search.base import (
    RankedSubset,
    RowFeatures,
    Search,
    SearchProblem,
    Subset,
    SubsetExamplePair,
    SubsetOutcome,
)
from explora.search.baselines import RandomSearch, SuccessiveHalving
from explora.search.explora import ExploraSearch

SEARCH_CLASSES: dict[str, type[Search]] = {
    "adaptive": AdaptiveSearch,
    "explora": ExploraSearch,
    "halving": SuccessiveHalving,
    "random-search": RandomSearch,
}

__all__ = [
    "SEARCH_CLASSES",
    "RankedSubset",
    "RowFeatures",
    "Search",
    "SearchProblem",
    "Subset",
    "SubsetExamplePair",
    "SubsetOutcome",
]
