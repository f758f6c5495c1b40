"""The cache key of a request."""

from hypothesis import given
from hypothesis import strategies as st

from explora.core.request import Request, SamplingParams

REQUESTS = st.builds(
    Request,
    prompt=st.sampled_from(["a", "b", [{"role": "user", "content": "a"}]]),
    sampling=st.builds(
        SamplingParams,
        max_tokens=st.sampled_from([1, 2]),
        temperature=st.sampled_from([0.0, 0.5]),
        stop=st.sampled_from([(), ("x",)]),
    ),
    sample_index=st.sampled_from([0, 1]),
    continuation=st.sampled_from([None, "c"]),
)


@given(REQUESTS, REQUESTS)
def test_cache_keys_are_equal_only_for_equal_requests_and_models(first, second):
    assert (first.compute_cache_key("m") == second.compute_cache_key("m")) == (first == second)
    assert first.compute_cache_key("m") != first.compute_cache_key("n")
