"""Surrogates of the same form as an identifier, and their substitution in the texts of one row.

A surrogate is derived from the workspace's secret, so it is the same in every run and cannot be
inverted without that secret. It lies in a range that is reserved for fiction, if one exists.
"""

import re
import string
from collections.abc import Iterable, Iterator, Sequence
from itertools import count

import phonenumbers
from stdnum import iban, luhn

from explora.core.redaction_key import RedactionKey
from explora.dataset.identifiers import (
    API_KEY_PREFIX,
    Identifier,
    extract_digits,
    parse_international_number,
)

MIN_PART_LENGTH = 4
PREFIX_LENGTHS = (3, 4, 6)
"""The lengths of an area code, a card's first group and its issuer number."""
MAX_UNIQUENESS_ATTEMPTS = 20
MAX_NUMBER_GROUPS = 10

_AREA_CODES = (
    *("202", "206", "212", "213", "214", "215", "303", "305", "312", "313"),
    *("404", "415", "416", "503", "512", "602", "617", "702", "713", "808"),
)
_FICTIONAL_PHONE_PREFIXES = {"33": "63998", "44": "7700900", "49": "3023125", "61": "25550"}
"""By country code, from ARCEP, Ofcom, the Bundesnetzagentur and ACMA."""
_TEST_CARD_PREFIXES = {"2": "222300", "3": "378282", "4": "400000", "5": "555555", "6": "601111"}
"""By first digit, the issuer numbers of the test cards of payment processors."""
_API_KEY_MARKER = "EXAMPLE"

_DIGIT_GROUP = re.compile(r"\d+")
_GROUP_SEPARATOR = re.compile(r"[ ./()\-\u2010-\u2013]{1,3}")
_WORD = re.compile(r"\w(?:[\w.+-]*\w)?")
_QUANTITY_BEFORE = re.compile(r"(?:[$€£¥₹] ?|\d[.,/:-])\Z")
_QUANTITY_AFTER = re.compile(r"[.,/:-]\d| ?[%€]")
_PART_CUE_BEFORE = re.compile(r"(?:end(?:ing|s)(?: in| with)?|code|digits|bin|[*•x]{2})\W{0,4}\Z")
_DOMAIN_CUE_BEFORE = re.compile(r"""(?:["']|\*@|[Dd]omain(?: is|:)? )\Z""")
_MASK_AFTER = re.compile(r"[ -]?[*•xX]{2}")

Replacement = tuple[int, int, str]
"""The start, the end and the new text of a span."""


class SurrogateMap:
    """The surrogates of one row's identifiers, including their other formats and their parts."""

    def __init__(self, key: RedactionKey, identifiers: Iterable[Identifier]) -> None:
        self._key = key
        self._numbers: dict[str, str] = {}
        self._number_suffixes: dict[str, str] = {}
        self._ambiguous_parts: dict[str, str] = {}
        """Prefixes and short suffixes of numbers, which are replaced only in a telling context."""
        self._emails: dict[str, str] = {}
        self._api_keys: dict[str, str] = {}
        self._domains: dict[str, str] = {}
        self._words: dict[str, str] = {}
        self._used_surrogates: set[str] = set()
        # An IBAN or an international number determines the shorter forms of the same number.
        for identifier in sorted(identifiers, key=_rank_identifier):
            if identifier.kind == "email":
                self._add_email(identifier.value)
            elif identifier.kind == "api_key":
                self._add_api_key(identifier.value)
            elif extract_digits(identifier.value) not in self._numbers:
                self._add_number(identifier)

    def substitute_text(self, text: str, identifiers: Sequence[Identifier]) -> str:
        """Replace the `identifiers` that were found in `text`, and other mentions of the row's."""
        replacements = [(item.start, item.end, self._get_surrogate(item)) for item in identifiers]
        replacements += [*self._find_word_mentions(text), *self._find_number_mentions(text)]
        characters, is_covered = list(text), bytearray(len(text))
        for start, end, surrogate in replacements:
            if not any(is_covered[start:end]):
                is_covered[start:end] = b"\1" * (end - start)
                characters[start:end] = [surrogate, *[""] * (end - start - 1)]
        return "".join(characters)

    def _get_surrogate(self, identifier: Identifier) -> str:
        value = identifier.value
        if identifier.kind == "api_key":
            return self._api_keys[value]
        if identifier.kind == "email":
            surrogate = self._emails[_normalize_email(value)]
            surrogate = surrogate if "@" in value else surrogate.replace("@", "%40")
            return surrogate.upper() if value.isupper() else surrogate
        return _overlay_digits(value, self._numbers[extract_digits(value)])

    def _add_email(self, value: str) -> None:
        address = _normalize_email(value)
        local_part, domain = address.split("@", 1)
        new_local_part = self._scramble_text(local_part.ljust(6, "a"), address)
        new_domain = self._scramble_text("aaaaaa", domain) + ".example.com"
        self._emails[address] = f"{new_local_part}@{new_domain}"
        self._domains[domain] = new_domain
        if not (local_part.isalpha() or local_part.isdecimal()):  # "support" is also a word.
            self._words[local_part] = new_local_part

    def _add_api_key(self, value: str) -> None:
        match = API_KEY_PREFIX.match(value)
        prefix = match[0] + _API_KEY_MARKER if match else ""
        surrogate = prefix + self._scramble_text(value[len(prefix) :], value)
        self._api_keys[value] = surrogate
        if not value[-MIN_PART_LENGTH:].islower() or not value[-MIN_PART_LENGTH:].isalpha():
            self._words[value[-MIN_PART_LENGTH:].lower()] = surrogate[-MIN_PART_LENGTH:]

    def _add_number(self, identifier: Identifier) -> None:
        digits = extract_digits(identifier.value)
        country_code, number = "", digits
        if identifier.kind == "phone":
            country_code, number = _split_phone_number(identifier.value)
        surrogate = self._numbers.get(number) or self._number_suffixes.get(number)
        surrogate = surrogate or self._generate_unique_number(identifier, country_code, number)
        prefixes = {digits.removesuffix(number)}
        if identifier.kind == "phone":
            prefixes |= {"", "0", country_code, f"{country_code}0", f"00{country_code}"}
        for prefix in prefixes:
            self._numbers.setdefault(prefix + number, prefix + surrogate)
        for length in range(2, len(number)):
            suffixes = self._number_suffixes if length >= MIN_PART_LENGTH else self._ambiguous_parts
            suffixes.setdefault(number[-length:], surrogate[-length:])
            if length in PREFIX_LENGTHS:
                self._ambiguous_parts.setdefault(number[:length], surrogate[:length])

    def _generate_unique_number(
        self, identifier: Identifier, country_code: str, number: str
    ) -> str:
        """Return a surrogate that differs from `number` and from the row's other surrogates."""
        for attempt in count():
            digits = self._scramble_text("0" * len(number), f"{attempt}:{number}")
            if identifier.kind == "phone":
                surrogate = _build_phone_number(country_code, digits)
            elif identifier.kind == "card":
                payload = _TEST_CARD_PREFIXES.get(number[0], "999999") + digits[6:-1]
                surrogate = payload + luhn.calc_check_digit(payload)
            elif identifier.kind == "iban":
                surrogate = _build_iban_digits(identifier.value, digits)
            else:
                surrogate = "999" + digits[3:] if len(digits) > 7 else "9" + digits[1:]
            last_digits = surrogate[-MIN_PART_LENGTH:]
            # A leading 0 would be invalid where JSON holds the last digits as an integer.
            is_usable = (
                surrogate not in self._used_surrogates
                and last_digits != number[-MIN_PART_LENGTH:]
                and (identifier.kind == "phone" or last_digits[0] != "0")
            )
            if is_usable or attempt == MAX_UNIQUENESS_ATTEMPTS:
                break
        self._used_surrogates.add(surrogate)
        return surrogate

    def _scramble_text(self, template: str, seed: str) -> str:
        """Replace each letter and digit of `template` by a pseudorandom one of the same class."""
        is_hex = len(template) >= 16 and re.fullmatch(r"[0-9a-fA-F-]+", template)
        letters = "abcdef" if is_hex else string.ascii_lowercase
        characters = []
        random_bytes = self._key.derive_bytes(seed, len(template))
        for character, byte in zip(template, random_bytes, strict=True):
            if character.isdecimal():
                character = str(byte % 10)
            elif character.isalpha():
                letter = letters[byte % len(letters)]
                character = letter.upper() if character.isupper() else letter
            characters.append(character)
        return "".join(characters)

    def _find_word_mentions(self, text: str) -> Iterator[Replacement]:
        for api_key, surrogate in self._api_keys.items():
            start = -1
            while (start := text.find(api_key, start + 1)) >= 0:
                yield start, start + len(api_key), surrogate
        for match in _WORD.finditer(text) if self._words or self._domains else ():
            word = match[0].rpartition("..")[2]  # An ellipsis precedes the end of a masked key.
            start, replacement = match.end() - len(word), self._words.get(word.lower())
            # A domain in prose or in a URL is a public site, and not a part of the address.
            if word.lower() in self._domains and (
                word == text or _DOMAIN_CUE_BEFORE.search(text, max(start - 20, 0), start)
            ):
                replacement = self._domains[word.lower()]
            if replacement:
                yield start, match.end(), replacement

    def _find_number_mentions(self, text: str) -> Iterator[Replacement]:
        groups = list(_DIGIT_GROUP.finditer(text)) if self._numbers else []
        for index, first in enumerate(groups):
            start, ends = first.start(), [first.end()]
            for group in groups[index + 1 : index + MAX_NUMBER_GROUPS]:
                if not _GROUP_SEPARATOR.fullmatch(text, ends[-1], group.start()):
                    break
                ends.append(group.end())
            for end in reversed(ends):
                if digits := self._find_surrogate_digits(text, start, end):
                    yield start, end, _overlay_digits(text[start:end], digits)
                    break

    def _find_surrogate_digits(self, text: str, start: int, end: int) -> str | None:
        """Return the new digits of `text[start:end]` if it is a known number or a part of one."""
        digits = extract_digits(text[start:end])
        if digits in self._numbers:
            return self._numbers[digits]
        if digits not in self._number_suffixes and digits not in self._ambiguous_parts:
            return None
        preceding_text = text[max(start - 20, 0) : start].lower()
        if (
            _QUANTITY_BEFORE.search(preceding_text)
            or _QUANTITY_AFTER.match(text, end)
            or text.count(".", start, end) == 1
        ):
            return None
        if digits in self._number_suffixes:
            return self._number_suffixes[digits]
        is_whole_text = len(digits) > 2 and end - start == len(text)
        is_part = _PART_CUE_BEFORE.search(preceding_text) or _MASK_AFTER.match(text, end)
        return self._ambiguous_parts[digits] if is_part or is_whole_text else None


def _rank_identifier(identifier: Identifier) -> bool:
    return identifier.kind != "iban" and "+" not in identifier.value


def _normalize_email(value: str) -> str:
    return (value if "@" in value else value.replace("%40", "@")).lower()


def _split_phone_number(value: str) -> tuple[str, str]:
    """Return the country code and the national number. Without a code, the format suggests one."""
    digits = extract_digits(value)
    if parsed := parse_international_number(value):
        number = phonenumbers.national_significant_number(parsed)
        if digits.endswith(number):
            return str(parsed.country_code), number
    if digits[0] == "0":
        return "33" if len(digits) == 10 else "44", digits[1:]
    return "1", digits[1:] if len(digits) == 11 and digits[0] == "1" else digits


def _build_phone_number(country_code: str, digits: str) -> str:
    """Return a national number as long as the random `digits`, which no subscriber has."""
    if country_code == "1":
        prefix = "55501"
        if len(digits) >= 10:
            prefix = _AREA_CODES[int(digits[:3]) % len(_AREA_CODES)] + prefix
    else:
        prefix = _FICTIONAL_PHONE_PREFIXES.get(country_code, "000")
    prefix = prefix[: len(digits) - 2]
    return prefix + digits[len(prefix) :]


def _build_iban_digits(value: str, digits: str) -> str:
    """Return the digits of a valid IBAN in the format of `value`, with a bank code of nines."""
    account_digits = "99999" + digits[7:] if len(digits) > 12 else digits[2:]
    check_digits: str = iban.calc_check_digits(_overlay_digits(value, "00" + account_digits))
    return check_digits + account_digits


def _overlay_digits(value: str, digits: str) -> str:
    """Return `value` with `digits` in place of its own, keeping every other character."""
    iterator = iter(digits)
    return "".join(next(iterator) if character.isdecimal() else character for character in value)
