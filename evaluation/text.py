"""What the text of responses shows: reasoning behaviours, repetition and language mixing."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from typing import Any

from ..core.measures import count_ngrams, loops
from .samples import Sample, by_problem, summarise
from .statistics import mean

_CJK = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces, so each character stands for a word
_WORD = re.compile(rf"[{_CJK}]|[^\W{_CJK}]+|[^\w\s]")
_SENTENCE_END = re.compile(r"(?<=[.?!])\s+|\n+")
_MATHS_OR_CODE = re.compile(r"```.*?```|`[^`\n]*`|\$\$.*?\$\$|\$[^$\n]*\$|\\[(\[].{0,2000}?\\[)\]]|\\[a-zA-Z]+", re.S)

_LET = r"(?:let me|let's|let us|i(?:'ll| will| should| need to| can| could)|we (?:should|need to|can|could))"
_MY = r"(?:i|we)"
_CUES = {
    "backtracking": (
        r"^\W*(?:but |oh,? |no,? |hmm+,? )?wait\b(?! (?:for|time|until))",
        r"\bhold on\b|\bscratch that\b|\bon second thoughts?\b|\bstart (?:over|again)\b|\boops\b",
        rf"\b{_MY}(?:'ve| have| must have| might have| may have)? made (?:a|an|some) (?:\w+ )?(?:mistake|error)",
        rf"\b{_MY} (?:mis(?:read|calculated|counted|understood|interpreted)|messed up|w(?:as|ere) wrong)\b",
        r"\b(?:that|this)(?:'s| is| seems| looks) (?:wrong|incorrect|not (?:quite )?(?:right|correct))\b",
        r"\b(?:that|this)(?: approach)? (?:can't|cannot|doesn't|does not|won't) (?:be right|seem right|work|help)\b",
        rf"\b{_LET} (?:go back|backtrack|redo|rethink|reconsider|try again)\b",
    ),
    "verification": (
        rf"\b{_LET} (?:\w+ )?(?:verify|check|confirm|make sure|test|validate|re-?check|recalculate)\b",
        r"\b(?:double|cross|sanity)[- ]check|\bchecks out\b|\bto be sure\b",
        r"^\W*(?:just )?to (?:verify|check|confirm)\b|^\W*(?:check|verification)\W*:",
        r"\b(?:plug|substitut)\w* (?:\S+ ){0,4}back in",
    ),
    "subgoals": (
        r"^\W*step \d+\b|^\W*(?:first|second|third|next|finally)(?:ly)?,",
        rf"^\W*(?:so,? )?(?:first|next|now|then),? {_LET} (?!(?:\w+ )?(?:verify|check|confirm))",
        rf"\b{_LET} (?:first|start by|begin by|break (?:\w+ ){{1,2}}(?:down|into))\b",
        r"\b(?:the|my|our) (?:first|next) (?:step|goal|task) is\b|\bit remains to\b",
    ),
    "perspective_changes": (
        r"\balternatively\b|\bon the other hand\b|^\W*(?:but |or )?what if\b|^\W*or (?:maybe|perhaps)\b",
        r"\b(?:another|a different|an alternative|a simpler|a better) (?:way|approach|method|angle|perspective|idea)\b",
        r"\b(?:think|look|approach) (?:\w+ ){0,3}differently\b",
    ),
}
BEHAVIOURS = tuple(_CUES)

FOREIGN_SHARE = 0.05


def words(text: str) -> list[str]:
    """Words and punctuation marks, in lower case."""
    return _WORD.findall(text.lower())


def count_behaviours(response: str) -> dict[str, int]:
    """Sentences with an English cue phrase. A repeated sentence counts once, so a loop is not taken for a search."""
    sentences = set(_SENTENCE_END.split(re.sub(r"<[^<>\s]{1,30}>", "\n", response.lower().replace("’", "'"))))
    return {name: sum(bool(_cue(name).search(sentence)) for sentence in sentences) for name in BEHAVIOURS}


def repeated_share(response: Sequence[str], n: int = 4) -> float:
    """The share of n-grams that came earlier in the same response."""
    grams = count_ngrams(response, n)
    return 1 - len(grams) / grams.total() if grams else 0.0


def foreign_share(response: str, question: str) -> float:
    """The share of words, maths and code aside, in a script that the question does not use."""
    expected = {*_scripts(question)} or {"LATIN"}
    scripts = _scripts(response)
    return sum(script not in expected for script in scripts) / len(scripts) if scripts else 0.0


def text_measures(samples: Sequence[Sample]) -> dict[str, Any]:
    groups = by_problem(samples)
    rows = [[_measure(sample) for sample in group] for group in groups]

    def per_problem(name: str) -> list[float]:
        return [mean([row[name] for row in group]) for group in rows]

    def share(name: str) -> dict[str, Any]:
        return summarise(groups, [mean([float(row[name] > 0) for row in group]) for group in rows], "share")

    length = mean(per_problem("words"))
    behaviours = {}
    for name in BEHAVIOURS:
        count = mean(per_problem(name))
        # Longer responses hold more of everything, so the rate is what tells a new habit from mere length.
        behaviours[name] = {"per_response": count, "per_1000_words": 1000 * count / max(length, 1), **share(name)}
    return {
        "behaviours": behaviours,
        "repetition": {"repeated_4grams": mean(per_problem("repeated")), **share("loops")},
        "language_mixing": {"foreign_words": mean(per_problem("foreign")), **share("mixed")},
    }


def _measure(sample: Sample) -> dict[str, float]:
    response, foreign = words(sample.response), foreign_share(sample.response, sample.question)
    return {
        **count_behaviours(sample.response),
        "words": sum(word[0].isalnum() for word in response),
        "repeated": repeated_share(response),
        "loops": sample.finish == "repetition" or loops(response),
        "foreign": foreign,
        "mixed": foreign > FOREIGN_SHARE,
    }


def _scripts(text: str) -> list[str]:
    # A single letter is a variable, such as π, unless it is a character of Chinese or Japanese.
    prose = words(_MATHS_OR_CODE.sub(" ", re.sub(r"</?[a-z_|]{1,30}>", " ", text)))
    scripts = [(_script(word[-1]), word) for word in prose if word.isalpha()]
    return [script for script, word in scripts if len(word) > 1 or script in ("CJK", "HANGUL")]


@cache
def _script(letter: str) -> str:
    script = unicodedata.name(unicodedata.normalize("NFKC", letter)[0], "UNKNOWN").split()[0]
    return "CJK" if script.startswith(("HIRAGANA", "KATAKANA")) else script


@cache
def _cue(behaviour: str) -> re.Pattern[str]:
    return re.compile("|".join(_CUES[behaviour]))
