"""The content hashes of examples."""

from dataclasses import replace

from explora.core.example import Example, compute_subset_id


def test_subset_id_depends_on_order_and_rationales():
    first = Example.create({"text": "a"}, "yes", "Because.")
    second = Example.create({"text": "b"}, "no")
    first_with_new_rationale = replace(first, rationale="Another reason.")
    subsets = [(first, second), (second, first), (first_with_new_rationale, second)]
    assert len(set(map(compute_subset_id, subsets))) == 3
