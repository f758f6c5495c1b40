"""Guards against untrusted values: excessive nesting, and spreadsheet formula injection."""

import re
from collections.abc import Mapping

MAX_NESTING_DEPTH = 64
"""Later steps traverse values recursively, so a deeper value could overflow the stack."""

_FORMULA_PATTERN = re.compile(r"\s*(?![-+][\d.,]*$)[=+@-]|[\t\r]")


def exceeds_max_depth(value: object) -> bool:
    """Return whether `value` has containers nested `MAX_NESTING_DEPTH` or more levels deep.

    The traversal is breadth-first and visits a shared container once per level, so it is fast
    even for cyclic or heavily aliased values.
    """
    nodes = [value]
    for _ in range(MAX_NESTING_DEPTH):
        containers = {id(node): node for node in nodes if isinstance(node, Mapping | list | tuple)}
        if not containers:
            return False
        nodes = [
            child
            for container in containers.values()
            for child in (container.values() if isinstance(container, Mapping) else container)
        ]
    return True


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value
