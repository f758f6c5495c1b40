"""Retries with exponential backoff, and adaptive concurrency, for rate limits and outages."""

import logging
import threading
import time
from collections.abc import Callable
from functools import lru_cache

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    stop_after_delay,
    wait_random_exponential,
)

from explora.config import ModelConfig
from explora.engines.api_client import ApiError

ROUNDS_PER_INCREASE = 4
"""Concurrency grows by one after this many rounds; a round is `concurrency` successes."""
_BACKOFF = wait_random_exponential(multiplier=0.5, min=0.25, max=30)
_ATTEMPTS_BEFORE_WARNING = 6

logger = logging.getLogger(__name__)


def build_retry_policy(
    config: ModelConfig,
    retryable_error_type: type[Exception],
    sleep: Callable[[float], None] | None = None,
) -> Retrying:
    """Retry `retryable_error_type` with exponential backoff, honoring `retry_after_seconds`.

    The last error is raised after `config.retries` retries or, if that is unset, after
    `config.retry_timeout` seconds. `sleep` replaces `time.sleep`.
    """

    def compute_delay(state: RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        retry_after_seconds = error.retry_after_seconds if isinstance(error, ApiError) else None
        backoff_seconds = float(_BACKOFF(state))
        if retry_after_seconds is None:
            return backoff_seconds
        jitter_seconds = backoff_seconds / 10
        return float(min(retry_after_seconds, config.retry_timeout)) + jitter_seconds

    def warn_if_still_failing(state: RetryCallState) -> None:
        if state.attempt_number == _ATTEMPTS_BEFORE_WARNING and config.retries is None:
            _log_retry_warning(str(config.base_url), config.retry_timeout, time.monotonic() // 60)

    stop_condition = (
        stop_after_delay(config.retry_timeout)
        if config.retries is None
        else stop_after_attempt(config.retries + 1)
    )
    return Retrying(
        retry=retry_if_exception_type(retryable_error_type),
        wait=compute_delay,
        before_sleep=warn_if_still_failing,
        stop=stop_condition,
        sleep=sleep or time.sleep,
        reraise=True,
    )


class ConcurrencyLimiter:
    """A thread-safe concurrency limit with additive increase and multiplicative decrease (AIMD)."""

    def __init__(self, max_concurrency: int) -> None:
        self._max_concurrency = max_concurrency
        self._limit = float(max_concurrency)
        self._lock = threading.Lock()
        self.decrease_count = 0

    @property
    def concurrency(self) -> int:
        """The number of requests that may be in flight."""
        return int(self._limit)

    def record_rate_limit(self, decrease_count_at_send: int) -> None:
        """Halve the limit, unless it has been decreased since the rejected request was sent.

        Concurrent requests tend to be rejected together, and must cause only one decrease.
        """
        with self._lock:
            if decrease_count_at_send == self.decrease_count:
                self._limit = max(self._limit / 2, 1)
                self.decrease_count += 1

    def record_success(self) -> None:
        """Increase the limit by one per `ROUNDS_PER_INCREASE` rounds, up to `max_concurrency`."""
        with self._lock:
            increment = 1 / (ROUNDS_PER_INCREASE * self._limit)
            self._limit = min(self._limit + increment, self._max_concurrency)


@lru_cache(1)
def _log_retry_warning(url: str, timeout_seconds: float, current_minute: float) -> None:
    """Log once per minute across all requests: `current_minute` is part of the cache key."""
    logger.warning(
        "%s is overloaded or unavailable; retrying for up to %g s (model.wait)",
        url,
        timeout_seconds,
    )
