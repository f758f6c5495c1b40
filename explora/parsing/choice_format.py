"""The `choice` answer format, whose answer is the letter of one option."""

import re

from explora.parsing.base import AnswerFormat, extract_gold_answer

# An option letter at the start of a span, but not the article "A" or the pronoun "I".
_LEADING_LETTER = re.compile(
    r"[\s\"'(\[#]{0,8}(?!I, [a-z])(?:(?i:option|choice) \(?)?"
    r"(?:([A-Ja-j])(?=[)\]:;!\"]|'(?!\w)|[.,](?![A-Za-z\d])|\s*$| -|\(?[\u3040-\u9fff])"
    r"|([B-HJ]) (?!=)|([AI]) (?![a-z=]))"
)
# The text after a letter that examines the option without selecting it: " gives 30", ": if".
_EXAMINATION = re.compile(
    r"\)?(?:[:.,]| -)? (?i:if|suppose|assum\w+|let's)\b"
    r"|\)? (?:is|was|would|gives|yields|says|states|fails|does|doesn't|isn't|can|cannot|can't|"
    r"could|might|seems|looks|means|implies|suggests)\b(?! (?:be )?(?:the |my )?"
    r"(?:correct|right|best|answer|choice|only|closest|most|true))"
)
_OPTION_WORD = r"(?i:option|choice|answer)[ :-]{1,3}"
# A letter within a sentence: "option B", "(B)", "B)" or "B".
_LETTER_MENTION = re.compile(
    rf"(?<![A-Za-z\d_'(])(?<![-+/] )(?P<word>{_OPTION_WORD})?\(?(?P<letter>[A-J])(?![\w'*+])"
    r"(?P<parenthesis>\))?"
)
# The end of the text before a letter that selects it.
_SELECTION_CUE = re.compile(
    r"(?:\b(?:is|be|it's|go(?:ing)? (?:with|for)|choose|pick|select"
    r"|say|think|guess|leaves|match(?:es)?"
    r"|(?:corresponds?|corresponding|closest|points?|leads?) to|so|therefore|thus|hence)[,:]?"
    r"|[选是为]择?)\s{0,3}[\"'\[]?\Z",
    re.IGNORECASE,
)
# The text after a letter that selects it.
_ENDORSEMENT = re.compile(
    r" (?:is|must be) (?:the |my )?(?:correct|right|best|answer|one|only|closest)\b| fits\b"
)
_CLAUSE_END = re.compile(
    r"[\"'\]]?(?:[.!]?\s*$|[.!:;]\s|\n|, (?![A-J]\b)| - | \("
    r"| (?:because|since|as|given|based|here)\b)"
)
# A word that makes the rest of its clause a trial or a rejection.
_HYPOTHESIS = re.compile(
    r"\b(?:if|whether|suppose|assum\w+|try(?:ing)?|check(?:ing)?|test(?:ing)?|consider|next|first"
    r"|eliminat\w+|wrong|cannot|can't|not|don't|wouldn't)\b[^,.\n]{0,25}\Z",
    re.IGNORECASE,
)
# A line that is a letter (group 1), optionally followed by its option's text (group 2).
_OPTION_LINE = re.compile(
    r"[\s#>-]{0,8}(?:Option )?[(\[]?([A-J])(?:[)\].]{0,2}\s*$|(?:[)\].:,]| -) ?(\S))"
)
# The end of a line that introduces the conclusion.
_CONCLUSION_INTRODUCTION = re.compile(
    r"(?:\b(?:is|be|are|answer|choose|select|pick)|\b(?:so|therefore|thus|hence|best|correct)\b.*):$",
    re.IGNORECASE,
)
_CONJUNCTION = r"(?:or|and|and/or|vs\.?|possibly|maybe|perhaps)"
# Two different letters: "A or C", "A, C", "(A) 12 or (B) 14", "A) 5, C) 7".
_MULTIPLE_LETTERS = re.compile(
    rf"(?<![\w'])(?P<one>[A-Za-z])[)\"']{{0,3}}"
    rf"(?:,? \(?{_CONJUNCTION} (?:(?:maybe|possibly|perhaps|also) )?| ?[,/&+;或和] ?|(?<!\)) "
    r"| ?(?=\())(?:(?i:option) )?[(\"']{0,3}"
    rf"(?!(?P=one))(?:[A-Z]|(?<![A-Z].)[b-j])"
    rf"(?=[)\"]|[.,]?$|[.,] | (?:{_CONJUNCTION}|are|could|both|dep))"
    r"|\((?P<first>[A-Z])\)(?:(?!(?i:both|either))[^.()\n]){1,80} or \((?!(?P=first))[A-Z]\)"
    r"|\A\(?[A-J]\) [^,()\n]{1,40}(?:,| and) \(?[A-J]\) (?!is|was|does)",
    re.MULTILINE,
)
# A letter followed by the text of its option: "(D) both".
_LETTER_WITH_TEXT = re.compile(rf"[\s(]{{0,4}}[A-Za-z][).:] {{1,3}}(?!{_CONJUNCTION}\b)\w")
_SENTENCE_END = re.compile(r"(?<=\w\w)\. |\n")
# A grade such as "A*" or "B+", which is not an option letter.
_LETTER_GRADE = re.compile(r"[A-J][*'+-]")
_MAX_SEARCHED_CHARS = 2000
_MAX_CONCLUSION_CHARS = 300
_MAX_LEADING_LINE_CHARS = 40


class ChoiceFormat(AnswerFormat):
    """The letter of exactly one option."""

    is_extractable_from_prose = True
    description = "one option letter"

    def extract_answer(self, text: str, is_explicit: bool) -> str | None:
        """Return the selected letter in uppercase, or None if there is none or several.

        Only the first line and the conclusion of an unmarked response are searched, because letters
        elsewhere are variables or options under discussion.
        """
        if is_explicit:
            text = text[:_MAX_SEARCHED_CHARS]
            if match := _LEADING_LETTER.match(text):
                return _get_single_letter(text, match.start(match.lastindex or 0))
            offsets = _find_selected_letters(text, is_explicit=True)
            return _get_single_letter(text, offsets[0]) if offsets else None
        lines = [line for line in text.split("\n") if line.strip()]
        return _extract_unmarked_letter(text, lines) if lines else None

    def has_answer_attempt(self, text: str) -> bool:
        return has_multiple_options(text)

    def parse_gold(self, gold: str) -> str | None:
        text = extract_gold_answer(gold)
        return None if _LETTER_GRADE.fullmatch(text) else self.parse_answer(text, is_explicit=True)

    def is_match(self, answer: str, gold: str) -> bool:
        return answer == gold


def has_multiple_options(text: str) -> bool:
    """Return whether `text` selects several options, as `B or D` does.

    `(D) both A and B` is one option followed by its text.
    """
    first_sentence = _SENTENCE_END.split(text[:_MAX_CONCLUSION_CHARS], maxsplit=1)[0]
    multiple = _MULTIPLE_LETTERS.search(first_sentence)
    return bool(multiple and (multiple.start() < 4 or not _LETTER_WITH_TEXT.match(text)))


def _extract_unmarked_letter(text: str, lines: list[str]) -> str | None:
    options = [_OPTION_LINE.match(line[:_MAX_CONCLUSION_CHARS]) for line in lines]
    bare_letters = [option[1] if option and not option[2] else None for option in options]
    if bare_letters[-1]:
        return bare_letters[-1] if set(bare_letters[-2:]) <= {None, bare_letters[-1]} else None
    if bare_letters[0]:
        return bare_letters[0]
    conclusion = text.rpartition("\n\n")[2][-_MAX_CONCLUSION_CHARS:]
    if index := _find_concluding_line(lines, options):
        return _extract_leading_letter(lines[index].lstrip(" #>-"))
    if offsets := _find_selected_letters(conclusion, is_explicit=False):
        leading_letter = _extract_leading_letter(text) if len(lines) == 1 else None
        return leading_letter or _get_single_letter(conclusion, offsets[-1])
    starts_option_list = len(lines) > 1 and options[1]
    if len(lines) > 1 and (starts_option_list or len(lines[0]) > _MAX_LEADING_LINE_CHARS):
        return None
    return _extract_leading_letter(lines[0])


def _find_concluding_line(lines: list[str], options: list[re.Match[str] | None]) -> int | None:
    """Return the index of the last option line if it is a conclusion, not an item of a list."""
    indices = [index for index, option in enumerate(options) if option]
    if not indices or not (index := indices[-1]) or options[index - 1]:
        return None
    introduction = lines[index - 1].rstrip()[-_MAX_CONCLUSION_CHARS:]
    if _CONCLUSION_INTRODUCTION.search(introduction):
        return index if index >= len(lines) - 3 else None
    is_only_option = indices == [len(lines) - 1]
    return index if is_only_option and not _HYPOTHESIS.search(introduction.rstrip(".")) else None


def _extract_leading_letter(line: str) -> str | None:
    if not (match := _LEADING_LETTER.match(line)):
        return None
    offset = match.start(match.lastindex or 0)
    return None if _EXAMINATION.match(line, offset + 1) else _get_single_letter(line, offset)


def _find_selected_letters(text: str, is_explicit: bool) -> list[int]:
    """Return the offsets of the letters that `text` selects, rather than only mentions."""
    offsets = []
    for mention in _LETTER_MENTION.finditer(text):
        prefix = text[max(mention.start() - 60, 0) : mention.start()]
        offset = mention.start("letter")
        if _HYPOTHESIS.search(prefix) or _EXAMINATION.match(text, offset + 1):
            continue
        is_option = mention["word"] or mention["parenthesis"]
        ends_clause = _CLAUSE_END.match(text, mention.end())
        is_whole_sentence = prefix.endswith((". ", "\n")) and text[mention.end() :] in ("", ".")
        if (
            _ENDORSEMENT.match(text, mention.end())
            or (_SELECTION_CUE.search(prefix) and (is_option or ends_clause))
            or (is_option and (is_explicit or is_whole_sentence or prefix.endswith("= ")))
        ):
            offsets.append(offset)
    return offsets


def _get_single_letter(text: str, offset: int) -> str | None:
    """Return the letter at `offset` in uppercase, or None if it is one of several alternatives."""
    nearby_matches = _MULTIPLE_LETTERS.finditer(text, max(offset - 100, 0), offset + 120)
    if any(multiple.start() <= offset < multiple.end() for multiple in nearby_matches):
        return None
    return text[offset].upper()
