"""Parsing of a judge model's yes-or-no verdict."""

import re

from explora.parsing.characters import fold_characters, truncate_at_end_token
from explora.parsing.markup import strip_markup
from explora.parsing.wrappers import find_json_wrapper, strip_field_name

_CLAUSE_END = r"[\"'})\]]{0,2} {0,3}(?:$|[.,:;!(\n]|- )"
_LEADING_VERDICT = re.compile(
    rf"[\W_]{{0,12}}(?:boxed\{{)?(?:(?:final )?(?:verdict|answer)\W{{1,8}})?"
    rf"(?:boxed\{{)?(yes|no)(?={_CLAUSE_END})",
    re.IGNORECASE,
)
# A "yes" or "no" that is a clause or a conclusion of its own, unlike in "it says yes".
_LATER_VERDICT = re.compile(
    r"(?:[.,:;!?\n-]|\b(?:so|and|or|but|is|be|thus|hence|therefore|overall|then|say|mean))"
    rf" {{0,3}}(?:an? )?[\"']?(yes|no)(?={_CLAUSE_END})",
    re.IGNORECASE,
)
_REVISION = re.compile(
    r"(?:[^\w\s]|\bbut)\s*+(?:wait|actually,|correction|on second thought)", re.IGNORECASE
)
# A reservation after "yes", whose conclusion the token limit may have cut off.
_RESERVATION = re.compile(r"\b(?:but|however|although|though|except)\b", re.IGNORECASE)


def parse_verdict(response: str) -> bool | None:
    """Return the verdict that starts `response`, or None if the rest may revise it."""
    text = truncate_at_end_token(response)
    if wrapper := find_json_wrapper(text, "verdict", is_open_ended=False):
        if text[: wrapper.start].strip("`json \n"):
            return None  # The judge may be quoting the judged response.
        text = (wrapper.value or "") + "\n" + text[wrapper.end :]
    text = strip_field_name(strip_markup(fold_characters(text)).text).strip()
    if not (match := _LEADING_VERDICT.match(text)):
        return None
    verdict, remainder = match[1].lower(), text[match.end() :]
    is_revised = (
        any(later.lower() != verdict for later in _LATER_VERDICT.findall(remainder))
        or _REVISION.search(remainder)
        or (verdict == "yes" and _RESERVATION.search(remainder))
    )
    return None if is_revised else verdict == "yes"
