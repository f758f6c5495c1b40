"""Load a published prompt as an application does, and print its latency and memory as JSON.

Usage: python application.py PROMPT_FILE QUERIES_FILE
"""

import json
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONCURRENT_QUERY_COUNT = 100
KIB_PER_MB = 1e6 / 1024


def profile_prompt(prompt_path: str, queries: list[str]) -> dict[str, float]:
    """Render every query, and check that concurrent threads render the same messages."""
    start_time = time.perf_counter()
    import explora  # the import counts toward the first query

    prompt = explora.load(prompt_path)

    def hash_messages(text: str) -> int:
        return hash(str(prompt.messages(text=text)))

    hash_messages(queries[0])
    first_query_seconds = time.perf_counter() - start_time

    latencies, expected_hashes = [], []
    warm_up_count = len(queries) // 2  # by then the heap has grown to fit the longest queries
    for index, text in enumerate(queries):
        if index == warm_up_count:
            warm_memory_mb = _read_memory_mb("VmRSS")
        start_time = time.perf_counter()
        expected_hashes.append(hash_messages(text))
        latencies.append(time.perf_counter() - start_time)
    memory_growth_mb = _read_memory_mb("VmRSS") - warm_memory_mb

    with ThreadPoolExecutor(8) as executor:
        concurrent_hashes = list(executor.map(hash_messages, queries[:CONCURRENT_QUERY_COUNT]))
    assert concurrent_hashes == expected_hashes[:CONCURRENT_QUERY_COUNT]
    assert "torch" not in sys.modules
    return {
        "first_query_seconds": first_query_seconds,
        "median_ms": 1000 * statistics.median(latencies),
        "p95_ms": 1000 * statistics.quantiles(latencies, n=20)[-1],
        "peak_memory_mb": _read_memory_mb("VmHWM"),
        "growth_bytes_per_query": 1e6 * memory_growth_mb / (len(queries) - warm_up_count),
    }


def _read_memory_mb(field: str) -> float:
    """Read `field` from /proc, because `getrusage` includes the parent process's peak."""
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) / KIB_PER_MB


if __name__ == "__main__":
    print(json.dumps(profile_prompt(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()))))
