"""The `math` and `numeric` answer formats, and the parsing and comparison of numbers."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from explora.parsing.base import AnswerFormat, extract_gold_answer
from explora.parsing.markup import PlainText

MAX_EXPRESSION_CHARS = 2000
# A formula in $...$ (group 1), or in \(...\) or \[...\] (group 2).
_DELIMITED_MATH = re.compile(
    r"(?<!\\)\${1,2}((?:\\\$|[^$]){1,2000})\${1,2}|\\[(\[](.{1,2000}?)\\[)\]]", re.S
)
# The end of a formula whose start preceded the answer marker.
_UNPAIRED_DELIMITER = re.compile(r"\\[)\]]|\A(?:\\[,;: ]|\s)++")
# A LaTeX command, including its argument if that is text.
_LATEX_WORDS = re.compile(r"\\(?:text\w{0,6}|mbox|mathrm|begin|end)\{[^{}]{0,200}\}|\\[A-Za-z]+")
# An English word that is not the name of a function.
_PROSE_WORD = re.compile(r"\b(?!sqrt|sin|cos|tan|log|exp|and\b)[A-Za-z]{3,}\b|\b(?:is|so|we|it)\b")
_EXPRESSION_SENTENCE_END = re.compile(r"\.\s+(?=[A-Z])|,? (?:because|since)\b")
_STANDALONE_NUMBER = re.compile(r"(?<!\S)-?\d[\d,./]{0,60}(?<=\d)(?=[.,]?(?!\S))")

_ASCII_REPLACEMENTS = {"{,}": ",", "\\!": "", "\\approx": "≈"}
# A sign in words, unlike the operator of "5 minus 3".
_SIGN_WORD = re.compile(
    r"(?:\bnegative|(?:^|(?<=[:=] )|(?<=\b(?:is|be|at|to|of) )|(?<=\bwas ))minus) (?=[$€£]?\d)",
    re.I,
)
# GSM8K's calculator annotation, which models imitate: <<9*2=18>>.
_CALCULATOR_ANNOTATION = re.compile(r"<<[^<>\n]{1,200}>>")
_LATEX_SPACE = re.compile(r"\\[,;: ]|\\q?quad\b|~")
# \frac{1}{2} or \frac12: the numerator is group 1 or 2, the denominator group 3 or 4.
_LATEX_FRACTION = re.compile(
    r"\\[dtc]?frac ?(?:\{ ?(-?[\d.,]{1,40}) ?\}|(\d)) ?(?:\{ ?(-?[\d.,]{1,40}) ?\}|(\d))"
)
_VULGAR_FRACTION = re.compile(r" ?[¼-¾⅐-⅞]")
# The "\times 10^{4}" of scientific notation; group 1 is the exponent.
_POWER_OF_TEN = re.compile(r"(?<=\d) ?(?:\\times|\\cdot|[x*\u00d7]) ?10\^\{?(-?\d{1,2})(?!\d)\}?")
# A degree sign, or the exponent of a unit such as "cm^2".
_UNIT_POWER = re.compile(r"\^\{?\\circ\}?|(?:(?<=m)|(?<=ft)|(?<=in)|(?<=/s))(?:\^\{?[23]\}?|[²³])")
_SCALE_FACTORS = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALE_FACTORS |= {"trillion": 10**12, "lakh": 10**5, "crore": 10**7, "bn": 10**9}
_SCALE_FACTORS |= {"k": 10**3, "万": 10**4, "亿": 10**8}
# Digits with any group and decimal separators.
_DIGITS = r"(?:\d{1,3}(?:[ ']\d{3}(?![\d/])){1,20}|\d++)(?:[.,]\d++)*+"
# A signed fraction or decimal, with an optional scale word and percent sign.
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-(?:[$€£] ?)?|[$€£]-)?(?<!\d)"
    rf"(?:(?:(?P<whole>\d{{1,60}}) (?:and )?)?"
    rf"(?P<numerator>{_DIGITS})/(?P<denominator>-?{_DIGITS})"
    rf"|(?P<decimal>{_DIGITS}|(?<![\w.])\.\d++)(?P<exponent>[eE][-+]?\d{{1,2}}(?!\d))?)"
    rf"(?: ?(?P<scale>(?ai:{'|'.join(word for word in _SCALE_FACTORS if len(word) > 1)})"
    r"s?\b|[万亿])"
    r"|(?P<kilo>k\b))?(?P<percent> ?%)?"
)
# (pattern, group separator, decimal separator) for 1.5, 1,250.5, 1,5 and 1.250,5.
_NOTATIONS = [
    (re.compile(r"\d*(?:\.\d+)?"), "", "."),
    (re.compile(r"[1-9]\d{0,2}(?:(?:,\d{2})*|(?:,\d{3})*),\d{3}(?:\.\d+)?"), ",", "."),
    (re.compile(r"\d+,\d+"), "", ","),
    (re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?"), ".", ","),
]
_OPERATOR = r"[-+*/x\u00d7\u00f7\u00b7]"
# The end of the preceding text that makes a number an operand, a bound or an alternative.
_OPERAND_BEFORE = re.compile(
    rf"(?:[\^√∛±∓<>≤≥{{_]|\\[a-z]{{2,12}}|_\{{?\w\}}?"
    r"|\b(?:sqrt|log|ln|sin|cos|tan|exp|root of))[ (]{0,3}\Z"
    rf"|(?:[\d)π%]|\b[a-z]) ?{_OPERATOR} ?[$(]?\Z|(?:\bpi ?/|\+/?-?|\d:) ?\Z(?<!: )(?<!^\+)"
    r"|\d%? (?:or|to) \$?\Z|\b(?:between \S{1,20} and|more than|less than) \$?\Z"
)
# The start of the following text that makes a number an operand, a bound or an alternative.
_OPERAND_AFTER = re.compile(
    r" ?(?:[\^√π²³¹⁰⁴-⁹⁻±<>≤≥]|\\[a-z]|(?:pi|sqrt|squared|cubed|factorial)\b|\*\*\d)"
    rf"|[a-bei-jnp-ru-zMB]\b|[}}(]|:\d| ?{_OPERATOR} ?[$(]?(?:[\d√π\\]|[a-gi-ln-rt-z]\b)"
    r"|,? (?:or|to) (?:maybe |possibly )?\$?-?\d| and an? (?:half|third|quarter)"
)
_MAX_NUMERAL_CHARS = 120

# A remark in parentheses, or a final calculation such as "(9 x 2)".
_PARENTHETICAL = re.compile(
    r"(?<![\w\\])\((?!or\b)(?=[^()]{0,200}?(?:[A-Za-z]{2}|=))[^()]{1,200}\)"
    r"|(?<=\w )\(\$?\d[\d.,$ ]{0,20}[-+*/x\u00d7][^()]{1,200}\)(?=\.?$)"
)
# A first paragraph that is only a number, followed by a short remark without an equation.
_LEADING_NUMBER_PARAGRAPH = re.compile(r"[$-]{0,2}\d[\d.,/]{0,40}%?\n\n(?=[A-Z(][^=]{0,400}\Z)")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|[;\n]")
_SUBORDINATE_CLAUSE = re.compile(r"\b(?:because|since|which|(?<=, )as|but|if)\b", re.IGNORECASE)
_CONCLUSION_CUE = re.compile(
    r"[=≈]|\b(?:so|therefore|thus|hence|total|altogether)\b", re.IGNORECASE
)
# The end of the text before a number that is context, not the answer: "in " of "in 3 days".
_TRAILING_PREPOSITION = re.compile(
    r"\b(?:after|in|for|per|over|within|from|each|every|on|at|across|not|than|out of|all"
    r"|(?<!left )(?<!up )with|since|if|the|during|step)(?: all)? \$?\Z",
    re.IGNORECASE,
)
_RESULT_MARKER = re.compile(r"(?<![<>])[=≈]|\bso\b(?! far)")
# The words that describe a leading number: " apples left", " boxes of".
_NUMBER_DESCRIPTION = re.compile(
    r"(?: (?!or\b)[a-z]{1,20}){0,3} (?:that|left|when|(?<=s )of)\b(?![^.]{0,80} or )"
)
# Several solutions: "x = 2 or x = 3", "5 (or 6)".
_ALTERNATIVES = re.compile(r"\d\$?,? (?:or|and) \$?\w ?=|\d\$?, \$?\w ?=|\(or \$?-?\d")
# A LaTeX command or a symbol that a plain number cannot contain.
_FORMULA = re.compile(r"\\[a-z]{2}|[\^√π±∞]")
_STARTS_WITH_NUMBER = re.compile(r"[^\w]{0,8}\d")
_FACTORIAL = re.compile(r"\$?\d{1,9}!\$?\.?")
_MAX_NUMBER_TEXT_CHARS = 4000
_MAX_EMPHASES = 20
# A number that may be context or the result: "at 40", unlike the duration "in 4 weeks".
_AMBIGUOUS_CONTEXT = re.compile(
    r"\b(?:with|at|for|from|on|in) \$?\d[\d.,]*+(?![ -](?:second|minute|hour|day|week|month|year))"
)
_LEADING_REASON = re.compile(r"\A\s*(?:Since|Because|As|Given) [^,]{1,200}, ")
# The end of the text before a number that may be a further result: a price or a conversion.
_RESULT_CUE = re.compile(
    r"\b(?:(?:for|at|with) [$€£]|(?:is|are|be|equals?|makes?|needs?|gives?) [$€£]?)\Z"
)
# Emphasized text that numbers a step: "Step 3", "2. Add", "Day 2:".
_HEADING = re.compile(r"(?i:step) \d|\d{1,2}\. [A-Z]|[A-Za-z ]{1,20} \d{1,2}:")
_NEGATION = re.compile(r"(?:\bnot|n't|\bthan) \$?\Z")
# The start of a sentence that comments on a result.
_REMARK = re.compile(
    r"\s*(?:\(|(?:Note|This (?:assumes|covers|includes)|That (?:covers|includes))\b)"
)
# Text beside a candidate that changes its value: another operand, a scale word or "not".
_VALUE_MODIFIER = re.compile(r"[\d\\^]|illion|thousand|\bnot\b")
_MATH_CHARACTER = re.compile(r"[\d$\\]")
# The position between the whole part and the fraction of 2\frac12.
_MIXED_FRACTION_BOUNDARY = re.compile(r"(?<=\d)(?=\\[dtc]?frac)")
_DIGIT_GROUP_SPACER = re.compile(r"[ ']")
_DIGIT_OR_FRACTION = re.compile(r"[\d¼-¾⅐-⅞]")
# A digit, a LaTeX command or pi.
_NUMERIC_CONTENT = re.compile(r"\d|\\[a-z]{2}|π")


class MathFormat(AnswerFormat):
    """A mathematical expression in LaTeX or plain text; the metric decides equivalence."""

    is_extractable_from_prose = True
    allows_multiline = True
    supports_labels = False
    markup_scope = "keep_math"
    description = "a mathematical expression"

    def compute_key(self, text: str) -> str:
        return "".join(text.split())

    def extract_answer(self, text: str, is_explicit: bool) -> str | None:
        """Return the only expression in an explicit span, or in an unmarked span's last line."""
        text = (
            text[: 2 * MAX_EXPRESSION_CHARS] if is_explicit else text[-2 * MAX_EXPRESSION_CHARS :]
        )
        text = _SIGN_WORD.sub("-", text)
        text = _DELIMITED_MATH.sub(
            lambda match: f"${' '.join((match[1] or match[2]).split())}$", text
        )
        lines = _UNPAIRED_DELIMITER.sub("", text).strip().splitlines() or [""]
        if is_explicit and "\\begin" in lines[0]:
            lines = [" ".join(lines)]
        sentences = _EXPRESSION_SENTENCE_END.split(lines[0 if is_explicit else -1])
        sentence = sentences[0 if is_explicit else -1].strip().removesuffix(".").strip()
        if "$" not in sentence.rstrip("$"):
            sentence = sentence.rstrip("$ ")
        if len(sentence) > MAX_EXPRESSION_CHARS:
            return None
        formulas = [match[1].strip() for match in _DELIMITED_MATH.finditer(sentence) if match[1]]
        surrounding_text = _DELIMITED_MATH.sub(" ", sentence)
        if not _PROSE_WORD.search(_LATEX_WORDS.sub(" ", surrounding_text)):
            return _DELIMITED_MATH.sub(lambda match: match[1] or "", sentence).strip() or None
        candidates = formulas or _STANDALONE_NUMBER.findall(surrounding_text)
        rest = surrounding_text if formulas else _STANDALONE_NUMBER.sub("", surrounding_text)
        if len(candidates) == 1 and not _VALUE_MODIFIER.search(rest):
            return candidates[0] or None
        return sentence if is_explicit and len(sentence.split()) == 1 else None

    def extract_from_prose(self, span: PlainText) -> str | None:
        """Return an emphasized number that a word follows, so that it is no part of a formula."""
        is_in_sentence = span.emphases and _PROSE_WORD.match(span.text, span.emphases[-1][1] + 1)
        return _parse_emphasized_number(span) if is_in_sentence else None

    def has_answer_attempt(self, text: str) -> bool:
        return bool(_MATH_CHARACTER.search(text.partition("\n")[0]))

    def parse_gold(self, gold: str) -> str | None:
        return self.parse_answer(
            extract_gold_answer(gold) or (gold if "\\begin" in gold else ""), True
        )


class NumberSpan(NamedTuple):
    """A number in normalized notation, with its offsets in the text."""

    number: str | None
    """None if the number is part of an expression or a range, as in `6√3` and `3 or 4`."""
    start: int
    end: int


def normalize_numerals(text: str) -> str:
    """Rewrite the LaTeX and Unicode numerals in `text` with digits, points and slashes."""
    for notation, replacement in _ASCII_REPLACEMENTS.items():
        text = text.replace(notation, replacement)
    text = _SIGN_WORD.sub("-", _CALCULATOR_ANNOTATION.sub("", _LATEX_SPACE.sub(" ", text)))
    text = _VULGAR_FRACTION.sub(
        _expand_vulgar_fraction, _UNIT_POWER.sub("", _POWER_OF_TEN.sub(r"e\1", text))
    )
    text = _MIXED_FRACTION_BOUNDARY.sub(" ", text)
    text = _LATEX_FRACTION.sub(lambda match: f"{match[1] or match[2]}/{match[3] or match[4]}", text)
    return re.sub(r"  +", " ", text)


def find_numbers(text: str) -> list[NumberSpan]:
    """Return the numbers in `text`, which must be a result of `normalize_numerals`."""
    return [
        NumberSpan(_parse_standalone_number(match), *match.span())
        for match in _NUMBER.finditer(text)
    ]


def parse_fraction(number: str) -> Fraction:
    """Return the exact value of a parsed `number`, ignoring a percent sign."""
    return Fraction(number.rstrip("%"))


def is_same_number(answer: str, gold: str, rounding: bool = False, percent: bool = False) -> bool:
    """Return whether the parsed numbers `answer` and `gold` are equal.

    With `percent`, 34% also equals 0.34. With `rounding`, they are compared at the coarser of their
    two precisions, within at most 5% of `gold`.
    """
    scales = [(1, 1)]
    if percent and answer.endswith("%") != gold.endswith("%"):
        scales.append((100, 1) if answer.endswith("%") else (1, 100))
    for answer_scale, gold_scale in scales:
        expected = parse_fraction(gold) / gold_scale
        tolerance = Fraction(0)
        if rounding:
            half_precision = (
                max(
                    _compute_precision(answer) / answer_scale, _compute_precision(gold) / gold_scale
                )
                / 2
            )
            tolerance = min(half_precision, abs(expected) / 20)  # 0 must not match 0.4.
        if abs(parse_fraction(answer) / answer_scale - expected) <= tolerance:
            return True
    return False


class NumberFormat(AnswerFormat):
    """Exactly one number: an integer, a decimal, a fraction or a percentage."""

    is_extractable_from_prose = True
    description = "one number"

    def extract_answer(self, text: str, is_explicit: bool) -> str | None:
        """Return the only number in an explicit span, or the conclusion of an unmarked one."""
        if is_explicit:
            return _parse_stated_number(normalize_numerals(text[:_MAX_NUMBER_TEXT_CHARS]))
        if leading_number := _LEADING_NUMBER_PARAGRAPH.match(text):
            return _parse_stated_number(leading_number[0])
        return _parse_concluding_number(text)

    def extract_from_prose(self, span: PlainText) -> str | None:
        return _parse_emphasized_number(span)

    def has_answer_attempt(self, text: str) -> bool:
        return bool(_NUMERIC_CONTENT.search(text))

    def parse_gold(self, gold: str) -> str | None:
        """Return the only number in `gold`; `3:30` and `2 or 4` give None."""
        first_line = extract_gold_answer(gold).partition("\n")[0][:_MAX_NUMBER_TEXT_CHARS]
        text = normalize_numerals(self.unwrap_span(self.remove_styling(first_line).text))
        return _parse_stated_number(text) if len(find_numbers(text)) == 1 else None

    def is_match(self, answer: str, gold: str) -> bool:
        return is_same_number(answer, gold)

    def canonicalize_answer(self, answer: str) -> str:
        return str(parse_fraction(answer))

    def extract_labels(self, answer: str) -> frozenset[str]:
        return frozenset(self._find_matching_labels(answer)[:1])


def _expand_vulgar_fraction(match: re.Match[str]) -> str:
    fraction = unicodedata.normalize("NFKC", match[0][-1]).replace("\N{FRACTION SLASH}", "/")
    follows_sign = match.string[match.start() - 1 : match.start()] == "-" and len(match[0]) == 1
    return fraction if follows_sign else f" {fraction}"


def _parse_standalone_number(match: re.Match[str]) -> str | None:
    text, (start, end) = match.string, match.span()
    if end - start > _MAX_NUMERAL_CHARS or _OPERAND_AFTER.match(text, end):
        return None
    if _OPERAND_BEFORE.search(text[max(start - 40, 0) : start]):
        return None
    if match["decimal"]:
        digits = _parse_decimal(match["decimal"])
        digits = digits and digits + (match["exponent"] or "")
    else:
        digits = _parse_quotient(match["whole"] or "0", match["numerator"], match["denominator"])
    if digits is None:
        return None
    if scale := match["scale"] or match["kilo"]:
        scaled = Fraction(digits) * _SCALE_FACTORS[scale.casefold().removesuffix("s")]
        digits = format(Decimal(scaled.numerator) / scaled.denominator, "f")
    if match["sign"]:
        digits = digits[1:] if digits.startswith("-") else f"-{digits}"
    return digits + "%" * bool(match["percent"])


def _parse_decimal(numeral: str) -> str | None:
    """Normalize separators: `1,250` is 1250, `1,25` is 1.25, and `1,2,5` gives None."""
    numeral = _DIGIT_GROUP_SPACER.sub("", numeral)
    for notation, group_separator, decimal_separator in _NOTATIONS:
        if notation.fullmatch(numeral):
            return numeral.replace(group_separator, "").replace(decimal_separator, ".")
    return None


def _parse_quotient(whole: str, numerator: str, denominator: str) -> str | None:
    dividend, divisor = _parse_decimal(numerator), _parse_decimal(denominator.lstrip("-"))
    if dividend is None or divisor is None or not Fraction(divisor):
        return None
    quotient = int(whole) + Fraction(dividend) / Fraction(divisor)
    return f"{'-' * denominator.startswith('-')}{quotient.numerator}/{quotient.denominator}"


def _compute_precision(number: str) -> Fraction:
    """Return the unit of the last decimal digit, or 0 for a fraction or an exponent."""
    if "/" in number or "e" in number.lower():
        return Fraction(0)
    return Fraction(1, 10 ** len(number.rstrip("%").partition(".")[2]))


def _parse_emphasized_number(span: PlainText) -> str | None:
    """Return the only emphasized number of the conclusion, which only remarks may follow."""
    text = span.text
    emphases = [
        (start, end)
        for start, end in span.emphases[-_MAX_EMPHASES:]
        if _DIGIT_OR_FRACTION.search(text, start, end) and not _HEADING.match(text, start)
    ]
    if not emphases or len(text) - emphases[-1][0] > _MAX_NUMBER_TEXT_CHARS:
        return None
    start, end = emphases[-1]
    prefix = _SENTENCE_END.split(text[max(start - _MAX_NUMBER_TEXT_CHARS, 0) : start])[-1]
    suffix, *later_sentences = _SENTENCE_END.split(text[end:])
    if len(emphases) > 1 and start - len(prefix) <= emphases[-2][0] < start:
        return None
    if (
        _CONCLUSION_CUE.search(_PARENTHETICAL.sub("", suffix).replace("total", ""))
        or _NEGATION.search(prefix[-20:])
        or not all(map(_is_remark, later_sentences))
    ):
        return None
    # The number is parsed in its sentence, where it may be an operand or have a sign.
    spans = find_numbers(normalize_numerals(prefix + text[start:end] + suffix))
    index = len(find_numbers(normalize_numerals(prefix)))
    is_single_number = len(find_numbers(normalize_numerals(text[start:end]))) == 1
    return spans[index].number if is_single_number and index < len(spans) else None


def _is_remark(sentence: str) -> bool:
    """Return whether `sentence` has no number that could be a result."""
    sentence = normalize_numerals(sentence)
    return bool(_REMARK.match(sentence)) or not _select_main_numbers(sentence)


def _select_main_numbers(sentence: str) -> list[NumberSpan]:
    """Return the numbers of `sentence` that are not context, as that of "in 3 days" is."""
    return [
        span
        for span in find_numbers(sentence)
        if not _TRAILING_PREPOSITION.search(sentence[max(span.start - 20, 0) : span.start])
    ]


def _parse_concluding_number(text: str) -> str | None:
    """Return the result of the last sentence of `text` that has a number."""
    last_digit = _DIGIT_OR_FRACTION.search(text[::-1])
    end = len(text) - last_digit.start() if last_digit else 0
    tail = normalize_numerals(text[max(end - _MAX_NUMBER_TEXT_CHARS, 0) : end + 100])
    sentences = [sentence for sentence in _SENTENCE_END.split(tail) if find_numbers(sentence)]
    if not sentences:
        return None
    *derivation, conclusion = sentences
    if find_numbers(main_clause := _LEADING_REASON.sub("", conclusion)):
        conclusion = main_clause
    stated_number = _parse_stated_number(conclusion)
    spans = find_numbers(conclusion)
    if len(spans) == 1 or _ALTERNATIVES.search(conclusion):
        return stated_number
    *other_numbers, last_number = [span.number for span in spans]
    if last_number and not any(other_numbers):  # The others are operands: "10-3 leaves 7".
        return last_number
    if "=" in conclusion:
        return stated_number
    # A conclusion with several numbers usually restates the result of the last equation.
    _, equals_sign, right_side = " ".join(derivation).rpartition("=")
    results = _collect_values(find_numbers(right_side)[:1] if equals_sign else [])
    earlier_values = _collect_values(find_numbers(" ".join(derivation)))
    if last_number and last_number == stated_number:
        return last_number
    restated = next((span for span in spans if _collect_values([span]) & results), None)
    if not restated and _AMBIGUOUS_CONTEXT.search(conclusion, max(spans[-1].start - 10, 0)):
        return None
    result = restated.number if restated else stated_number
    has_further_result = any(
        span.number != result
        and not _collect_values([span]) <= earlier_values
        and _RESULT_CUE.search(conclusion, max(span.start - 20, 0), span.start)
        for span in spans
    )
    # In "she sells 9 eggs for $18", either number may be the answer.
    return None if has_further_result else result


def _collect_values(spans: list[NumberSpan]) -> set[Fraction]:
    return {parse_fraction(span.number) for span in spans if span.number}


def _parse_stated_number(text: str) -> str | None:
    if _ALTERNATIVES.search(text) or _FACTORIAL.fullmatch(text):
        return None
    if find_numbers(without_parentheticals := _PARENTHETICAL.sub("", text)):
        text = without_parentheticals
    sentences = [sentence for sentence in _SENTENCE_END.split(text) if find_numbers(sentence)]
    if not sentences:
        return None
    if _STARTS_WITH_NUMBER.match(sentences[0]) and "=" not in sentences[0]:
        return _parse_sentence_number(sentences[0])
    if _CONCLUSION_CUE.search(sentences[-1]):
        return _parse_sentence_number(sentences[-1])
    numbers = set(map(_parse_sentence_number, sentences))
    return numbers.pop() if len(numbers) == 1 else None


def _parse_sentence_number(sentence: str) -> str | None:
    """Return the result of `sentence`, ignoring reasons, operands and context ("in 3 days")."""
    main_clause = _SUBORDINATE_CLAUSE.split(sentence, maxsplit=1)[0]
    is_direct_answer = (
        _STARTS_WITH_NUMBER.match(main_clause)
        and len(find_numbers(main_clause)) == 1
        and "=" not in main_clause
    )
    if not is_direct_answer and find_numbers(result := _RESULT_MARKER.split(sentence)[-1]):
        sentence = result
    if find_numbers(main_clause := _SUBORDINATE_CLAUSE.split(sentence, maxsplit=1)[0]):
        sentence = main_clause
    if _FORMULA.search(sentence):
        return None
    spans = find_numbers(sentence)
    main_spans = _select_main_numbers(sentence)
    if _STARTS_WITH_NUMBER.match(sentence) and _NUMBER_DESCRIPTION.match(sentence, spans[0].end):
        main_spans = spans[:1]
    numbers = [span.number for span in main_spans or spans]
    if None in numbers or len({parse_fraction(number) for number in numbers if number}) != 1:
        return None
    return numbers[0]
