"""Character-level normalization of a response: end tokens and Unicode variants."""

import re
import unicodedata
from functools import lru_cache

# A special token that ends a turn or pads it, as servers leak it into a response.
_END_TOKEN = re.compile(
    r"<[|\uff5c](?:[\w\u2581]{0,20}(?:end|eo[stm])(?!_of_box)[\w\u2581]{0,24}|return|pad|im_start)"
    r"[|\uff5c]>|<(?:/s|/?eos|eot|pad|/?end_of_(?:turn|text|utterance)|turn\||extra_id_1)>"
    r"|\[(?:eos|end of text|\|endofturn\|)\]",
    re.IGNORECASE,
)
# Zero-width and directional characters. The joiners are excluded: they are part of some spellings.
_INVISIBLE = re.compile(r"[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_ASCII_BY_VARIANTS = {
    "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\u2796\u02d7\ufe58": "-",
    "\u2018\u2019\u201a\u201b\u02bc\u2032\u00b4": "'",
    "\u201c\u201d\u201e\u201f\u00ab\u00bb\u300c\u300d\u300e\u300f": '"',
    "\u3010\u3014": "[",
    "\u3011\u3015": "]",
    "\u3001\uff64": ", ",
    "\u3002\uff61": ". ",
    "\u2044": "/",
    "\ufe0e\ufe0f": "",
}
_REPLACEMENTS = {
    variant: replacement
    for variants, replacement in _ASCII_BY_VARIANTS.items()
    for variant in variants
}
# Superscripts and fractions are not folded, because NFKC would turn 5² into 52.
_FOLDED_DECOMPOSITIONS = ("<wide>", "<font>", "<small>")
# An em dash that separates clauses, and so is neither a hyphen nor a minus sign.
_CLAUSE_DASH = re.compile(r"(?<=[\w)*])[\u2014\u2015](?=\S)")
# A fullwidth comma that does not group thousands.
_LIST_COMMA = re.compile(r"\uff0c(?!\d{3}(?!\d))")
_NON_ASCII = re.compile(r"[^\x00-\x7f]")


def truncate_at_end_token(response: str) -> str:
    """Return `response` up to the first end token that follows any text."""
    start = 0
    for token in _END_TOKEN.finditer(response):
        if response[start : token.start()].strip():
            return response[start : token.start()]
        start = token.end()
    return response[start:]


def strip_trailing_end_tokens(response: str) -> str:
    """Remove the end tokens after the last text of `response`, which may quote others."""
    end, has_html_element = len(response), response.find("<s>", 1) > 0
    for token in reversed(list(_END_TOKEN.finditer(response))):
        if (token[0] == "</s>" and has_html_element) or response[token.end() : end].strip():
            break
        end = token.start()
    return response[:end]


def remove_invisible_characters(text: str) -> str:
    """Remove the zero-width and directional characters that belong to no spelling."""
    return _INVISIBLE.sub("", text)


def fold_characters(text: str) -> str:
    """Replace typographic, fullwidth and CJK variants with ASCII, and drop format characters."""
    if text.isascii():
        return text
    text = _LIST_COMMA.sub(", ", _CLAUSE_DASH.sub(" - ", text))
    return _NON_ASCII.sub(lambda match: _fold_character(match[0]), text)


@lru_cache(maxsize=8192)
def _fold_character(character: str) -> str:
    if character in _REPLACEMENTS:
        return _REPLACEMENTS[character]
    if (category := unicodedata.category(character)) in ("Cf", "Zs"):
        return " " if category == "Zs" else ""
    if unicodedata.decomposition(character).startswith(_FOLDED_DECOMPOSITIONS):
        return unicodedata.normalize("NFKC", character)
    return character
