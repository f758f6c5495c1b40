"""Whether `auto` may replace a published static prompt by one that retrieves its exemplars."""

from explora.config import SearchConfig
from explora.prompt.published import PublishedPrompt


def allows_retrieval(search_config: SearchConfig, published: PublishedPrompt | None) -> bool:
    """Return whether the search may propose per-query prompts.

    If `search.shape` is unset, a static prompt stays static unless `auto` chose it while it could
    have chosen retrieval: an application may depend on a form that the user asked for.
    """
    if search_config.shape is not None:
        return search_config.shape != "fixed"
    if published is None or not published.spec.is_static:
        return True
    selection = published.document["selection"]
    is_auto_choice = search_config.with_updates(method=selection["method"]).is_auto_method
    return is_auto_choice and not selection.get("stays_fixed")
