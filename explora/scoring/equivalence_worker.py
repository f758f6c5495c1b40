"""The subprocess that checks mathematical equivalence with Math-Verify.

It reads one JSON `[answer, gold]` pair per line of stdin and prints `true` or `false`.
"""

import json
import re
import sys
from typing import Any

ROUNDING_DECIMALS = 6
# Plain-text notation that must be converted to LaTeX: "sqrt(2)", "√2", "pi".
_SQRT_CALL = re.compile(r"(?<![\\a-z])sqrt\(([^()]*)\)")
_SQRT_SYMBOL = re.compile(r"√(\d+|[a-z])")
_PI = re.compile(r"(?<![\\a-z])pi\b|π")
_ZEROS_AFTER_POINT = re.compile(r"(?<=\.)0+")


def main() -> None:
    """Print "ready", then answer each line of stdin until it is closed."""
    from math_verify import LatexExtractionConfig, parse, verify

    def parse_expression(text: str) -> Any:
        # The box makes Math-Verify parse the whole expression or nothing.
        boxed = f"\\boxed{{{_convert_to_latex(text)}}}"
        configs = [LatexExtractionConfig(boxed_match_priority=0)]
        return parse(boxed, configs, extraction_mode="first_match")

    print("ready", flush=True)
    for line in sys.stdin:
        answer, gold = json.loads(line)
        # Rounding must not make all small numbers equal.
        zero_count = max(map(len, _ZEROS_AFTER_POINT.findall(f"{answer} {gold}")), default=0)
        is_equivalent = verify(
            parse_expression(gold),
            parse_expression(answer),
            float_rounding=ROUNDING_DECIMALS + zero_count,
        )
        print(json.dumps(bool(is_equivalent)), flush=True)


def _convert_to_latex(text: str) -> str:
    latex = _SQRT_CALL.sub(r"\\sqrt{\1}", text).replace("**", "^")
    latex = _SQRT_SYMBOL.sub(r"\\sqrt{\1}", latex)
    return _PI.sub(r"\\pi ", latex)


if __name__ == "__main__":
    main()
