"""Removal of Markdown and LaTeX styling, in one linear pass that records what was emphasized."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

MarkupScope = Literal["all", "keep_math", "keep_code"]
"""What to remove. `keep_math` keeps formulas; `keep_code` removes only asterisks and fences."""

# A line that opens or closes a code block, or a block quote's prefix.
_BLOCK_MARKUP = re.compile(
    r"^[ \t]{0,8}(?:```|~~~)[\w+-]{0,20}[ \t]{0,8}(?:\n|\Z)|(?<= )```\w{0,20}\n|^> (?=[^\d\s])",
    re.MULTILINE,
)
# A run of emphasis marks, or a blank line, which no emphasis crosses.
_MARKDOWN_TOKEN = re.compile(r"\\.|\*++|_++|`++|</?(?:b|strong|em|i|u|code|label|category)>|\n\n")
_EMPHASIS_COMMANDS = "textbf|mathbf|boldsymbol|bm|emph|textit|underline"
_LATEX_TOKEN = re.compile(
    rf"\\(?:(?P<emphasis>{_EMPHASIS_COMMANDS})|(?P<text>mbox|text(?:rm|sf|tt|normal)?"
    r"|math(?:it|rm|sf|tt))) ?\{"
    r"|(?P<delimiter>\\[()\[\]]|\\(?:left|right|displaystyle)\b|\$\$)"
    r"|(?P<escape>\\[_&%$#* ])|\\.|[{}]"
)
# Inline math by Pandoc's rule, under which "$5 and $6" is none; or with a space on both sides.
_INLINE_MATH = re.compile(
    r"(?<![\\$])\$(?![\s$])(?:\\.|[^$\n\\]){1,300}+(?<!\s)\$(?!\d)"
    r"|(?<!\S)(?<!\d )\$ (?:\\.|[^$\n\\]){1,300}+(?<= )\$(?! ?\d)"
)
# What precedes an operator or a subscript, as in 2*3 and (a)_1, and never an opening mark.
_OPERAND_END = re.compile(r"[A-Za-z0-9)\]}^]")
_ANSWER_WORD = re.compile(r"\banswer\b", re.IGNORECASE)
_MAX_TEXT_COMMAND_CHARS = 200

TextRange = tuple[int, int]
"""The start and end offsets of a part of a text."""


class PlainText(NamedTuple):
    """A text without markup."""

    text: str
    emphases: tuple[TextRange, ...] = ()
    """The ranges of `text` that were bold, italic or code, in order."""

    def select_part(self, part: str) -> PlainText:
        """Return the last occurrence of `part`, with the emphases that lie inside it."""
        offset = self.text.rfind(part) if self.emphases else -1
        return PlainText(
            part,
            tuple(
                (start - offset, end - offset)
                for start, end in self.emphases
                if 0 <= offset <= start and end <= offset + len(part)
            ),
        )


class _Markup(NamedTuple):
    """The ranges of an opening and a closing mark. A single mark has an empty closing range."""

    opening: TextRange
    closing: TextRange
    is_emphasis: bool = False


@lru_cache(maxsize=4)  # the steps of one parse strip the same text several times
def strip_markup(text: str, scope: MarkupScope = "all") -> PlainText:
    r"""Remove the styling of `text`. Unpaired marks stay, as in `A*`, and so does `\boxed{}`."""
    text = _BLOCK_MARKUP.sub("", text)
    markups = list(_iter_markdown(text, scope))
    if scope != "keep_code":
        markups += _iter_latex(text, scope)
    if scope == "all":
        markups += (
            _Markup((match.start(), match.start() + 1), (match.end() - 1, match.end()))
            for match in _INLINE_MATH.finditer(text)
        )
    parts, plain_offsets, offset, length = [], {}, 0, 0
    for start, end in sorted(mark for markup in markups for mark in markup[:2]):
        parts.append(text[offset:start])
        length += len(parts[-1])
        plain_offsets[start] = length
        offset = max(offset, end)
    emphases = {
        (plain_offsets[markup.opening[0]], plain_offsets[markup.closing[0]])
        for markup in markups
        if markup.is_emphasis
    }
    return PlainText("".join(parts) + text[offset:], tuple(sorted(emphases)))


def _iter_markdown(text: str, scope: MarkupScope) -> Iterator[_Markup]:
    openings_by_kind: dict[str, list[TextRange]] = {}
    for token in _MARKDOWN_TOKEN.finditer(text):
        mark, (start, end) = token[0], token.span()
        if mark == "\n\n":
            openings_by_kind.clear()
        if mark[0] in "\\\n" or (scope == "keep_code" and mark[0] != "*"):
            continue
        before, after = text[start - 1 : start] or " ", text[end : end + 1] or " "
        if is_tag := mark[0] == "<":
            can_close, can_open = "/" in mark, "/" not in mark
        else:
            can_close = not before.isspace() and not (after.isalnum() and mark in ("*", "_", "__"))
            can_open = not after.isspace() and not _OPERAND_END.match(before)
        openings = openings_by_kind.setdefault(mark.strip("</>") if is_tag else mark[0], [])
        if not (can_close and openings):
            if can_open:
                openings.append((start, end))
            continue
        while openings and start < end:
            opening_start, opening_end = openings.pop()
            # The outer marks pair up, so that **A*** keeps the asterisk of A*.
            width = end - start if is_tag else min(opening_end - opening_start, end - start)
            opening_mark_start = opening_start if is_tag else opening_end - width
            yield _Markup((opening_mark_start, opening_end), (end - width, end), is_emphasis=True)
            if opening_mark_start > opening_start:
                openings.append((opening_start, opening_mark_start))
            end -= width


def _iter_latex(text: str, scope: MarkupScope) -> Iterator[_Markup]:
    openings: list[re.Match[str]] = []
    for token in _LATEX_TOKEN.finditer(text):
        if token["delimiter"] or token["escape"]:
            end = token.end() - bool(token["escape"])
            if scope == "all":
                yield _Markup((token.start(), end), (end, end))
        elif token["emphasis"] or token["text"] or token[0] == "{":
            openings.append(token)
        elif token[0] == "}" and openings and (opening := openings.pop())[0] != "{":
            content_end = min(token.start(), opening.end() + _MAX_TEXT_COMMAND_CHARS)
            # In a formula, \text{} marks a unit or a word, unless it announces the answer.
            if (
                scope == "all"
                or opening["emphasis"]
                or _ANSWER_WORD.search(text, opening.end(), content_end)
            ):
                yield _Markup(opening.span(), token.span(), bool(opening["emphasis"]))
