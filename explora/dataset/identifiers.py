"""Detection of direct identifiers: e-mail addresses, API keys, and phone, card and account numbers.

Patterns propose spans. A number is accepted only if a validator, an unambiguous format or a label
directly before it shows that it is an identifier, because a replaced quantity corrupts an exemplar.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import Literal, NamedTuple

import phonenumbers
from stdnum import iban, luhn

IdentifierKind = Literal["email", "api_key", "iban", "card", "account", "phone"]

MAX_LABEL_LENGTH = 60
MAX_NUMBER_LENGTH = 30
MIN_ACCOUNT_DIGITS = 6
MAX_PHONE_DIGITS = 15
TRUNK_PREFIX_REGIONS = ("GB", "FR", "AU", "DE", "IN", "JP")
"""The numbering plans against which a national number with a leading 0 is validated."""

# The start of a token. In JSON text, the letter of an escape such as \n is not part of it.
_START = r"(?:(?<![A-Za-z\d])(?!(?<=\\)[nrt])|(?<=\\[nrt]))"
_DASH = r"\-\u2010-\u2013"
# Scripts without spaces are excluded, since an address would absorb the sentence around it.
_LETTER = r"A-Za-z\d\u00c0-\u024f\u0370-\u052f"
_EMAIL = re.compile(
    rf"{_START}[{_LETTER}](?:[{_LETTER}_.%+-]|'(?=\w)){{0,63}}(?:@|%40)"
    rf"(?:[{_LETTER}-]{{1,63}}\.){{1,8}}(?!(?:png|jpe?g|gif|svg|webp)\b)[A-Za-z]{{2,24}}"
)
API_KEY_PREFIX = re.compile(
    r"sk-(?:proj-|ant-(?:api\d\d-)?)?|[spr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-"
    r"|xox[abeprs]-|hf_|gsk_|npm_|pypi-|AIza|A[KS]IA|SG\.|eyJ"
)
_KEY_BODY = r"[A-Za-z0-9_-]{16,}+(?:\.[A-Za-z0-9_-]{16,}+)*+"
_PREFIXED_KEY = re.compile(rf"{_START}(?<![_-])(?:{API_KEY_PREFIX.pattern}){_KEY_BODY}")
_LONG_TOKEN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_+/-]{15,}+(?:\.[A-Za-z0-9_-]{16,}+)*+")
_IBAN = re.compile(rf"{_START}[A-Za-z]{{2}}\d\d(?:[ -]?[A-Za-z0-9]){{11,30}}")
_NUMBER = re.compile(rf"\(?\+?\d+(?:(?:[ ./{_DASH}]|[ {_DASH}]?\(|\)[ {_DASH}]?| - )\d+)*")
_NUMBER_START = re.compile(rf"(?<!\d)(?<!\d[.,/{_DASH}])\(?\+?\d")
_NUMBER_END = re.compile(rf"(?<=\d)(?!\d|[.,:{_DASH}]\d| ?%)")
_ACCOUNT_CODE = re.compile(r"(?<![\w-])[A-Z]{1,5}-?\d[A-Z\d-]{4,30}(?<!-)(?![\w-])")
_HAS_NUMBER = re.compile(r"\d(?:\D{0,5}\d){5}")

_LABEL_END = r"""[\s:=#"'`*(\\-]*\Z"""
_NUMBER_WORD = r"(?:numbers?|num|no|nr|id|#)\.?"
_LABEL_START = r"(?:(?<![a-z])|(?<=\\n))"
_KEY_LABEL = re.compile(
    rf"(?:(?:api|access|secret|private|licen[cs]e|my|the)[ _-]?key|token|secret|bearer)"
    rf"(?: is| was)?{_LABEL_END}",
    re.IGNORECASE,
)
_ACCOUNT_LABEL = re.compile(
    rf"{_LABEL_START}(?:(?:account|acct|acc|a/c|routing|card)\.?[ _-]?{_NUMBER_WORD}(?: is| was)?"
    rf"|(?:iban|kontonummer|sort code)(?: is)?|account|acct\.?|a/c|konto|cuenta|compte)"
    rf"{_LABEL_END}",
    re.IGNORECASE,
)
_CARD_LABEL = re.compile(
    rf"{_LABEL_START}(?:card|visa|mastercard|amex|cc|pan)(?:[ _-]?{_NUMBER_WORD})?(?: is| was)?"
    rf"{_LABEL_END}",
    re.IGNORECASE,
)
_PHONE_LABEL = re.compile(
    rf"{_LABEL_START}(?:(?:tele|cell)?phone|tel[eé]fono?|téléphone|tel|mobile|cell|fax|whatsapp|sms"
    r"|call(?:back|ed|ing)?|dial|ring|(?:text|reach|contact) (?:me|us|him|her|them)|my number"
    rf"|contact)\.?(?:[ _-]?(?:{_NUMBER_WORD}|me|us|him|her|them|back|at|on|is))*{_LABEL_END}",
    re.IGNORECASE,
)
_QUANTITY_BEFORE = re.compile(r"(?:[$€£¥₹]|\d ?[+*/=\u00d7^]) ?\Z|<<\Z")
_QUANTITY_AFTER = re.compile(r" ?(?:=|[+*\u00d7^] ?\d|[€£]|(?:dollars|euros|usd|eur)\b)", re.I)
_DATE_OR_DECIMAL = re.compile(
    r"\d\d?([./-])\d\d?\1(?:19|20)\d\d(?!\d)|(?:19|20)\d\d([./-])\d\d?\2\d\d?(?!\d)|\d+\.\d+\Z"
    r"|(?:(?:19|20)\d\d[ /-]){1,}(?:19|20)\d\d\Z"
)
_CARD_FORMAT = re.compile(
    rf"\d{{13,19}}|\d{{4}}([ .{_DASH}])"
    r"(?:\d{4}\1\d{4}\1\d{3,4}(?:\1\d{3})?|\d{6}\1\d{4,5})"
)
_CARD_ISSUER = re.compile(
    r"4\d{12}|(?:[46]\d|5[0-8]|35)\d{14}(?:\d{3})?|2[2-7]\d{14}|3[47]\d{13}|3[0689]\d{12}"
)
_NORTH_AMERICAN_FORMAT = re.compile(
    rf"(?:1[ .{_DASH}]?)?(?:\([2-9]\d\d\)[ {_DASH}]?\d{{3}}[ .{_DASH}]"
    rf"|[2-9]\d\d(?:[ {_DASH}]\d{{3}}[{_DASH}]|\.\d{{3}}\.))\d{{4}}"
)
_SPACED_NORTH_AMERICAN_FORMAT = re.compile(r"(?:1 )?\d{3} \d{3} \d{4}")
_LOCAL_PHONE_FORMAT = re.compile(rf"\d{{3,4}}[ {_DASH}]\d{{4}}|\d\d(?: \d\d){{3}}")


class Identifier(NamedTuple):
    """An identifier at `text[start:end]`."""

    kind: IdentifierKind
    start: int
    end: int
    value: str


def find_identifiers(text: str, field_name: str = "") -> list[Identifier]:
    """Return the identifiers in `text`, in order and without overlap.

    `field_name` acts as a label before the text, so that a column `phone` needs no other evidence.
    """
    prefix = f"{field_name}: " if field_name else ""
    labeled_text = prefix + text
    is_covered = bytearray(b"\1" * len(prefix) + b"\0" * len(text))
    identifiers = []
    for kind, start, end in _propose_spans(labeled_text):
        if not any(is_covered[start:end]):
            is_covered[start:end] = b"\1" * (end - start)
            value = labeled_text[start:end]
            identifiers.append(Identifier(kind, start - len(prefix), end - len(prefix), value))
    return sorted(identifiers, key=lambda identifier: identifier.start)


def extract_digits(text: str) -> str:
    """Return the decimal digits of `text`, converted to ASCII."""
    digits = "".join(filter(str.isdecimal, text))
    return digits if digits.isascii() else "".join(str(unicodedata.decimal(d)) for d in digits)


def parse_international_number(value: str) -> phonenumbers.PhoneNumber | None:
    """Return the phone number if `value` starts with + or 00 and has a possible length."""
    value = value.lstrip("(")
    if not re.match(r"\+|00[1-9]", value):
        return None
    try:
        number = phonenumbers.parse("+" + extract_digits(value).removeprefix("00"))
    except phonenumbers.NumberParseException:
        return None
    result = phonenumbers.is_possible_number_with_reason(number)
    return number if result == phonenumbers.ValidationResult.IS_POSSIBLE else None


def _propose_spans(text: str) -> Iterator[tuple[IdentifierKind, int, int]]:
    """Yield the span of each identifier. Of two that overlap, the more specific comes first."""
    if "@" in text or "%40" in text:
        yield from (("email", *match.span()) for match in _EMAIL.finditer(text))
    if _LONG_TOKEN.search(text):
        for match in _PREFIXED_KEY.finditer(text):
            if _is_random_token(match[0]):
                yield "api_key", *match.span()
        for match in _LONG_TOKEN.finditer(text):
            if _is_random_token(match[0]) and _is_preceded_by(_KEY_LABEL, text, match.start()):
                yield "api_key", *match.span()
    if not _HAS_NUMBER.search(text):
        return
    yield from _find_ibans(text)
    for match in _ACCOUNT_CODE.finditer(text):
        has_enough_digits = len(extract_digits(match[0])) >= MIN_ACCOUNT_DIGITS
        if has_enough_digits and _is_preceded_by(_ACCOUNT_LABEL, text, match.start()):
            yield "account", *match.span()
    for match in _NUMBER.finditer(text):
        if len(match[0]) >= MIN_ACCOUNT_DIGITS:
            yield from _find_numbers(text, *match.span())


def _find_ibans(text: str) -> Iterator[tuple[IdentifierKind, int, int]]:
    position = 0
    while match := _IBAN.search(text, position):
        position = match.start() + 1
        # The pattern also consumes the words that follow, so each word boundary is tried.
        for word in re.finditer(r"[A-Za-z\d]+", match[0]):
            if iban.is_valid(match[0][: word.end()], check_country=False):
                yield "iban", match.start(), match.start() + word.end()
                break


def _find_numbers(text: str, start: int, end: int) -> Iterator[tuple[IdentifierKind, int, int]]:
    """Yield the identifiers in a run of digit groups, such as a card number and its expiry date."""
    while first := _NUMBER_START.search(text, start, end):
        start = first.end()
        limit = min(end, first.start() + MAX_NUMBER_LENGTH)
        ends = [index for index in range(limit, start, -1) if _NUMBER_END.match(text, index)]
        for index in ends:
            value = text[first.start() : index]
            number_start = first.start() + (value[0] == "(" and ")" not in value)
            if kind := _classify_number(text, number_start, index):
                yield kind, number_start, index
                start = index
                break


def _classify_number(text: str, start: int, end: int) -> IdentifierKind | None:
    value = text[start:end]
    digits = extract_digits(value)
    if (
        len(digits) < MIN_ACCOUNT_DIGITS
        or _DATE_OR_DECIMAL.match(value)
        or _QUANTITY_AFTER.match(text, end)
        or _is_preceded_by(_QUANTITY_BEFORE, text, start)
    ):
        return None
    is_in_list = bool(re.fullmatch(r"\d{3} ", text[max(start - 4, 0) : start]))
    is_in_word = bool(re.search(r"(?<!\\)[A-Za-z][_-]?\Z", text[max(start - 3, 0) : start]))
    if _CARD_FORMAT.fullmatch(value):
        is_valid = _CARD_ISSUER.fullmatch(digits) and luhn.is_valid(digits)
        if (is_valid and not is_in_word) or _is_preceded_by(_CARD_LABEL, text, start):
            return "card"
    if _is_preceded_by(_ACCOUNT_LABEL, text, start):
        return "account"
    if len(digits) > MAX_PHONE_DIGITS:
        return None
    if _has_phone_format(value, digits, is_in_list) and not is_in_word:
        return "phone"
    is_long_enough = len(digits) > 8 or _LOCAL_PHONE_FORMAT.fullmatch(value)
    if is_long_enough and _is_preceded_by(_PHONE_LABEL, text, start):
        return "phone"
    return None


def _has_phone_format(value: str, digits: str, is_in_list: bool) -> bool:
    """Return whether `value` is a phone number even without a label."""
    has_separators = len(value.lstrip("+")) > len(digits)
    if number := parse_international_number(value):
        if "+" in value:
            return len(digits) > 8 and (has_separators or phonenumbers.is_valid_number(number))
        return has_separators and not is_in_list and phonenumbers.is_valid_number(number)
    if _NORTH_AMERICAN_FORMAT.fullmatch(value):
        return True
    if is_in_list or not has_separators:
        return False
    if _SPACED_NORTH_AMERICAN_FORMAT.fullmatch(value):
        return _is_valid_in_region(digits, "US")
    # ISBNs and lists of decimals also start with 0, but have a group of one digit.
    has_single_digit_group = re.search(r"(?<!\d)\d(?!\d)", value)
    if digits[0] != "0" or not 10 <= len(digits) <= 12 or has_single_digit_group:
        return False
    return any(_is_valid_in_region(digits, region) for region in TRUNK_PREFIX_REGIONS)


def _is_valid_in_region(digits: str, region: str) -> bool:
    try:
        return phonenumbers.is_valid_number(phonenumbers.parse(digits, region))
    except phonenumbers.NumberParseException:
        return False


def _is_preceded_by(pattern: re.Pattern[str], text: str, index: int) -> bool:
    return bool(pattern.search(text, max(index - MAX_LABEL_LENGTH, 0), index))


def _is_random_token(token: str) -> bool:
    """Return whether `token` looks generated, unlike a hyphenated phrase or a variable's name."""
    return any(
        len(part) >= 8 and re.search(r"\d.*[A-Za-z]|[A-Za-z].*\d|(?:[a-z][A-Z].*){4}", part[:80])
        for part in re.split(r"[_./-]", token)
    ) or bool(re.fullmatch(r"A[KS]IA[A-Z]{16}", token))
