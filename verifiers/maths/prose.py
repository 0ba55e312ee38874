"""The answer of a model that marks none: "The answer is 12", "A: 12", or "so she has 12 apples left"."""

import re
from itertools import pairwise

from .values import NUMBER_WORDS

NUMBER = (
    r"(?:(?<![\w)])[-−]\$?)?(?:\d+ \d+/\d+|\d+:\d\d\b|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:e-?\d+|/\d+|\^\d+)?)(?: ?\\?%| (?:percent|thousand|million|billion)\b)?"
)
_TAIL_CHARS = 2000
_VALUE = re.compile(
    r"\$\$(?P<a>[^$]+)\$\$|\\\[(?P<b>.+?)\\\]|\\\((?P<c>.+?)\\\)"
    r"|(?<!\\)\$(?P<d>[^$\s](?:[^$\n]*[^$\s\\])?)\$(?!\d)"
    r"|(?P<e>[-\d]*(?:\\(?:[dt]?frac|sqrt|pi)(?:\{(?:[^{}]|\{[^{}]*\})*\})*)+(?:/\d+)?"
    rf"|[(\[]{NUMBER}(?:, ?{NUMBER})+[)\]]|(?<![a-zA-Z\d^_]){NUMBER})",
    re.DOTALL,
)
_STATEMENT = re.compile(
    r"\banswer(?: to [^\n.:]{1,60}?)?[*_ ]*(?:(?:is|would be|will be|should be|must be)\b[*_ ]*:?|[:=])"
    r"|^[#* ]*(?:final )?answer[* ]*$|^A:|答案[是为:：]+",
    re.IGNORECASE | re.MULTILINE,
)
_ALTERNATIVE = re.compile(r"\b(?:or|alternatively),? (?:maybe |perhaps )?(?:the )?(?:final )?$", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[.!?。])(?<![ap]\.m\.)(?<!\bsq\.)\s+|\n+")
_ASIDE = re.compile(r",? (?:because|since|which|as|where|when|if)\b|\s\((?=[a-z]{2,} )(?!or )")
_JOINER = re.compile(
    r"(?P<comma>[ *$]*(?:,|,? and)[ *$]*)|(?:[ *]*[a-z]+)?[ *$,.(]*\b(?:or|to|maybe|perhaps|possibly)\b"
    r"(?:,? (?:maybe|perhaps|possibly|it|is|could|might|be))*[ *$]*(?:[a-z] ?= ?)?",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)?[ *$]*$")
_GIVING_UP = re.compile(
    r"\b(?:(?:cannot|can't|could not|couldn't|unable to|not able to) (?:be )?"
    r"(?:determine|tell|solve|find|settle|decide)|(?:do not|don't) know|not sure|no way to (?:tell|know)|give up)",
    re.IGNORECASE,
)
_NOISE = re.compile(r"<<[^<>\n]*>>|<\|\w+\|>|</?[a-z_]+>")  # calculator notes, special tokens and tags
_DISPLAY = re.compile(r"\$\$[^$]+\$\$|\\\[.+?\\\]", re.DOTALL)
_WORD = re.compile(r"(?<![\\a-zA-Z])(?!sqrt|sin|cos|tan|log|inf)[a-zA-Z]{3,}|\b(?:is|so|it|of|be|to|we|he)\b", re.I)


def stated_answer(text: str, question: str) -> str | None:
    """What follows the last "the answer is". Empty if that denies an answer; None if nothing is stated."""
    text = _tidy(text)
    for statement in reversed(list(_STATEMENT.finditer(text))):
        offered = _ALTERNATIVE.search(text, max(0, statement.start() - 30), statement.start())
        if offered and (first := stated_answer(text[: offered.start()], question)):
            return f"{first} or {stated_answer(text[statement.start() :], question)}"
        sentences = _sentences(text[statement.end() :].lstrip("*_: \n"))
        if not sentences:
            continue
        clause = _ASIDE.split(sentences[0])[0]
        if len(sentences) > 1 and re.match(r"(?:or|maybe|perhaps)\b", sentences[1], re.IGNORECASE):
            clause += " " + sentences[1]
        if re.match(r"(?:not|unknown|unclear|(?:more|less|greater|fewer) than|at least|at most)\b", clause):
            return ""
        if re.match(r"(?:divisible|a multiple|consistent|reasonable)\b", clause):
            continue
        if _is_formula(clause):
            return _bare(clause)
        values = list(_VALUE.finditer(clause))
        if values:
            leads = len(clause[: values[0].start()].split()) <= 1 and "=" not in clause
            return _with_neighbours(clause, values, 0 if leads else _likeliest(clause, values, question)) or ""
        is_remark = re.match(r"(?:correct|right|indeed|in|a whole|an integer)\b", clause)
        if not is_remark and len(sentences) == 1 and 0 < len(clause.split()) <= 6:
            return _bare(clause)
    return None


def answer_in_prose(text: str, question: str) -> str | None:
    """The value in the last sentence that has one."""
    sentences = _sentences(_tidy(text))
    if len(sentences) == 1 and re.fullmatch(r"[^\W\d]+(?: [^\W\d]+)?", _bare(sentences[0])):
        return _bare(sentences[0])
    for index in reversed(range(len(sentences))):
        sentence = sentences[index]
        if _GIVING_UP.search(sentence):
            return None
        if index and re.match(r"(?:or|maybe|perhaps)\b", sentence, re.IGNORECASE):
            sentence = f"{sentences[index - 1]} {sentence}"
        if _is_formula(sentence) and re.search(r"[\d\\=^+]", sentence):
            return _bare(sentence)
        if values := list(_VALUE.finditer(sentence)):
            return _with_neighbours(sentence, values, _likeliest(sentence, values, question))
        if index == len(sentences) - 1 and (word := _number_word(sentence)):
            return word
    return None


def _tidy(text: str) -> str:
    text = _NOISE.sub("", text[-_TAIL_CHARS:]).replace("π", r"\pi")
    text = re.sub(r"√\(?(\d+)\)?", r"\\sqrt{\1}", text)
    return _DISPLAY.sub(lambda match: " ".join(match[0].split()), text)


def _sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if re.search(r"\w", sentence)]


def _bare(text: str) -> str:
    return text.replace("**", "" if text.count("**") % 2 == 0 or text.endswith(("**", "**.")) else "**").strip(" .*_")


def _is_formula(text: str) -> bool:
    """No words but those inside LaTeX commands."""
    return text.isascii() and not _WORD.search(re.sub(r"\\(?:text\w*|mbox|mathrm|begin|end)\{[^{}]*\}", "", text))


def _text(value: re.Match[str]) -> str:
    return value[value.lastgroup or 0].strip()


def _likeliest(sentence: str, values: list[re.Match[str]], question: str) -> int:
    """A bold value, else the result of the last sum, else the last one that the question did not supply."""
    indices = range(len(values))
    bold = [i for i in indices if sentence.count("**", 0, values[i].start()) % 2]
    results = [i for i in indices if sentence[: values[i].start()].rstrip(" $*\\").endswith("=")]
    given = set(re.findall(NUMBER, question))
    pool = bold or indices
    if results and results[-1] in pool:
        pool = [i for i in pool if i >= results[-1]]
        return next((i for i in reversed(pool) if _text(values[i]) not in given), pool[0])
    return next((i for i in reversed(pool) if _text(values[i]) not in given), pool[-1])


def _with_neighbours(sentence: str, values: list[re.Match[str]], chosen: int) -> str | None:
    """The chosen value, with those that "or" or a list ties to it."""
    gaps = [_JOINER.fullmatch(sentence, a.end(), b.start()) for a, b in pairwise(values)]
    first = last = chosen
    while first > 0 and gaps[first - 1]:
        first -= 1
    while last < len(gaps) and gaps[last]:
        last += 1
    if _DENIAL.search(sentence[: values[first].start()]):
        return None
    is_list = all(gap and gap["comma"] for gap in gaps[first:last])
    return (", " if is_list else " or ").join(_text(value) for value in values[first : last + 1])


def _number_word(sentence: str) -> str | None:
    """ "She has twelve left." The word "one" is too common to count."""
    words = [word for word in re.findall(r"[a-z-]+", sentence.lower()) if word in NUMBER_WORDS and word != "one"]
    concludes = re.search(r"\b(?:so|therefore|thus|has|have|left|there are|total)\b", sentence, re.IGNORECASE)
    return NUMBER_WORDS[words[0]] if len(words) == 1 and concludes else None
