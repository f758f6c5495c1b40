"""Top-k selection and row exclusion, which all per-query selectors share."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from explora.core.example import Example
from explora.retrieval.ranking import EXCLUDED_SCORE, RowLocator, select_top_k


@given(st.lists(st.sampled_from([EXCLUDED_SCORE, -1, 0, 1]), max_size=12), st.integers(-1, 14))
def test_top_k_equals_a_stable_sort_of_the_rows_that_are_not_excluded(scores, count):
    eligible = [index for index, score in enumerate(scores) if score != EXCLUDED_SCORE]
    expected = sorted(eligible, key=lambda index: -scores[index])[: max(count, 0)]
    assert select_top_k(np.array(scores, np.float32), count) == expected


def test_top_k_among_candidates_returns_indices_into_all_scores():
    scores = np.array([9, 1, 8, 3, EXCLUDED_SCORE], np.float32)
    assert select_top_k(scores, 3, np.array([1, 3, 4])) == [3, 1]


def test_leaking_rows_are_the_query_row_and_its_group():
    def create_row(text, group):
        return replace(Example.create({"text": text}, "x"), group=group)

    rows = tuple(map(create_row, "abcd", ["first", "first", "", ""], strict=True))
    locator = RowLocator(rows)
    assert set(locator.find_leaking_rows(rows[1])) == {0, 1}
    assert locator.find_leaking_rows(rows[2]) == [2]
    assert locator.find_leaking_rows(create_row("e", "first")) == [0, 1]
    assert locator.find_leaking_rows(create_row("e", "second")) == []
