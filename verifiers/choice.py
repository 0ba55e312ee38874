"""Multiple choice: which option does the response pick, by letter or by text?"""

import re
from string import ascii_uppercase

from ..core.problem import Problem, Verdict
from .base import NO_ANSWER, Attempt, Verifier
from .maths.compare import NeedsAlgebra, NoAlgebra, same_answer
from .maths.extraction import extract, marked_answer

_TAIL_CHARS = 2000
_MARKUP = re.compile(r"\\(?:text\w*|math\w+|mbox|left|right)|\\[()\[\],;]|\\(?= )|[{}$*`]")
_STATEMENT = re.compile(
    r"\b(?:answer|(?:correct|right|best|final|my) (?:answer )?(?:option|choice))s?(?: to [^\n.:]{1,60}?)?"
    r" *(?:(?:is|are|(?:will|would|should|must) be)\b *[:,]?|[:=])"
    r"|\bans(?:wer)?(?:\.? *[:=-]|(?= \(?(?-i:[A-Z])\)?\.? *$))"
    r"|\bI(?:'ll|'d| will| would)? (?:choose|pick|select|go with)\b|^[# ]*(?:final )?answer *$|答案[是为:：]+",
    re.IGNORECASE | re.MULTILINE,
)
_FILLER = re.compile(
    r"(?:(?:therefore|thus|clearly|probably|likely|either|both|options?|choices?|letter)\b[ ,:]*)*", re.I
)
# "A" and "I" are also words, so those two count only when no other word follows.
_LETTER = re.compile(
    r"[(\[]([A-Za-z])[)\]]|([B-HJ-Z])(?![\w'’=^+-]|\.\w)|([AI])(?= (?:or|and|is|because|since|as)\b)"
    r"|([A-Za-z])(?= *(?:$|[\n),:;/(]|\.(?!\w)|[-–—] ))"
)
_JOINER = re.compile(r"[ ).]*(?:(?:[,/&;(]|\b(?:or|and|maybe|perhaps|possibly)\b) *)+(?:option +)?", re.IGNORECASE)
_ALTERNATIVE = re.compile(r"\b(?:or|maybe|perhaps|possibly|(?:could|might|may) (?:also )?be) +(?:option +)?", re.I)
_NAMED = re.compile(
    r"(?<!not )\b(?:[Oo]ption|[Cc]hoice) \(?([A-Z])\b|(?<![\w)])(?<!not )\(([A-Z])\)"
    r"|\b([A-Z]) is (?:the )?(?:correct|right|best|answer)"
)
_REJECTED = re.compile(r"\)? (?:is|are) (?:not|wrong|incorrect)")
_LISTED = re.compile(r"^ *\(?([A-Z])[).:] ", re.MULTILINE)


def options_of(problem: Problem) -> dict[str, str]:
    """By letter. A problem that does not list its options is taken to have up to ten."""
    choices = problem.spec.get("choices") or [""] * 10
    return dict(zip(ascii_uppercase, map(str, choices), strict=False))


def gold_letters(problem: Problem) -> set[str]:
    """Empty if the gold answer is none of the options. `A, C` asks for both."""
    gold, options = (problem.answer or "").strip(), options_of(problem)
    if re.fullmatch(r"\(?[A-Za-z][).]?(?:[, ]+\(?[A-Za-z]\)?)*", gold):
        letters = set(re.findall("[A-Z]", gold.upper()))
        if letters <= options.keys():
            return letters
    return {letter for letter, text in options.items() if text and text == gold}


def picked_letters(conclusion: str, options: dict[str, str], *, strict: bool = False) -> set[str]:
    marked = marked_answer(conclusion)
    if marked is not None or strict:
        return _picks(marked or "", options)
    text = conclusion[-_TAIL_CHARS:].replace("**", "")
    for statement in reversed(list(_STATEMENT.finditer(text))[-5:]):
        if letters := _picks(text[statement.end() :].lstrip(": \n").partition("\n\n")[0], options):
            return letters
    lines = [line for line in text.splitlines() if line.strip()] or [""]
    goes_through_the_options = len(set(_LISTED.findall(text))) > 1
    if goes_through_the_options and _LISTED.match(lines[-1]):
        return set()
    if not goes_through_the_options:
        for line in dict.fromkeys([lines[-1], lines[0]]):
            if not _REJECTED.search(line[:30]) and (letters := _picks(line, options)):
                return letters
    named = {m[m.lastindex or 0] for m in _NAMED.finditer(lines[-1]) if not _REJECTED.match(lines[-1], m.end())}
    return (named & options.keys()) or _by_text(extract(text) or "", options)


def _picks(text: str, options: dict[str, str]) -> set[str]:
    """The options that `text` opens with, and any that it offers beside them."""
    plain = _MARKUP.sub("", text[:_TAIL_CHARS]).strip()
    spelt_out = {letter for letter, option in options.items() if option and _words(option) == _words(plain)}
    if spelt_out and plain.strip("(). ") not in options:  # the option "I and II" does not pick a letter I
        return spelt_out
    letters: set[str] = set()
    at = filler.end() if (filler := _FILLER.match(plain)) else 0
    while (match := _LETTER.match(plain, at)) and (letter := match[match.lastindex or 0].upper()) in options:
        letters.add(letter)
        joiner = _JOINER.match(plain, match.end())
        if joiner is None:
            break
        at = joiner.end() - joiner[0].endswith("(")
    if not letters:
        return _by_text(text.partition("\n")[0], options)
    rest = plain
    for letter in letters:
        rest = rest.replace(options[letter], "", 1)  # an option may itself read "A or B"
    others = (_LETTER.match(rest, alternative.end()) for alternative in _ALTERNATIVE.finditer(rest))
    offered = {match[match.lastindex or 0] for match in others if match} | set(_LISTED.findall(rest))
    return letters | (offered & options.keys())


def _words(text: str) -> list[str]:
    return _MARKUP.sub("", text).casefold().rstrip(". ").split()


def _by_text(answer: str, options: dict[str, str]) -> set[str]:
    """The one option whose value is `answer`."""
    letters = {letter for letter, option in options.items() if option and answer and _same_value(option, answer)}
    return letters if len(letters) == 1 else set()


def _same_value(option: str, answer: str) -> bool:
    try:
        return same_answer(option, answer, NoAlgebra())
    except NeedsAlgebra:
        return False


class ChoiceVerifier(Verifier):
    def __init__(self, *, strict: bool) -> None:
        self._strict = strict

    def grade_one(self, attempt: Attempt) -> Verdict:
        options, gold = options_of(attempt.problem), gold_letters(attempt.problem)
        picked = picked_letters(attempt.conclusion, options, strict=self._strict)
        if not picked:
            return NO_ANSWER
        answer = ", ".join(sorted(picked))
        if picked == gold or (len(picked) == len(gold) == 1 and _same_text(picked | gold, options)):
            return Verdict.of(True, answer)
        return Verdict.of(False, answer, "several answers" if len(picked) > len(gold) else "different answer")


def _same_text(letters: set[str], options: dict[str, str]) -> bool:
    """Some published problems list the right option twice."""
    texts = {options[letter] for letter in letters}
    return len(texts) == 1 and texts != {""}
