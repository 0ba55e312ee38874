"""Algebra by Math-Verify's parser and sympy. Only worker processes import this: it patches both libraries."""

import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NoReturn

import sympy
import sympy.physics.units  # `simplify` would import it later, and it builds its names through `eval`
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from math_verify import verify
from math_verify.grader import should_treat_as_complex
from sympy.core.function import AppliedUndef
from sympy.parsing import sympy_parser

from .arithmetic import variable_value, with_mixed_numbers_as_sums

_DIGITS = 60


class Unreadable(Exception):
    """The parser does not know this notation."""


class UnreadableGold(Exception):
    """So nothing can be compared with it."""


class _Parser(_Latex2Sympy):
    def parse_number(self, text: str) -> Any:
        # The library would hand the digits to `eval`, and make a float of a decimal.
        return sympy.Rational(*Fraction(text.replace(",", "")).as_integer_ratio())


def forbid_eval() -> None:
    """Closes the one door through which sympy runs text as Python, whichever library knocks."""

    def refuse(*_: object) -> NoReturn:
        raise Unreadable

    sympy_parser.eval_expr = refuse
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off


def _parse(text: str) -> Any:
    text = with_mixed_numbers_as_sums(text).replace(r"\newrow", r"\\").replace("%", r"\%")
    text = re.sub(r"([\d.]+) ?°", r"(\\frac{\1\\pi}{180})", text)
    text = re.sub(r"\^(\d\d+)", r"^{\1}", text)
    while (nested := re.sub(r"\^(\w+\^(?:\w+|\{.*\}))(?!\^)", r"^{\1}", text)) != text:  # towers grow from the top
        text = nested
    config = ConversionConfig(interpret_as_mixed_fractions=False, lowercase_symbols=False)
    try:
        return _Parser(is_real=not should_treat_as_complex(text), config=config).parse(text)
    except MemoryError:
        raise
    except Exception as error:  # the parser raises bare `Exception`
        raise Unreadable from error


def _expression(text: str) -> Any:
    parsed = _parse(text)
    if not isinstance(parsed, sympy.Expr):
        raise Unreadable
    # `a(b+c)` is parsed as a call, and a symbol's assumptions vary with the text around it.
    parsed = parsed.replace(
        lambda part: isinstance(part, AppliedUndef) and len(part.args) == 1 and part.name not in "fgh",
        lambda call: sympy.Symbol(call.name) * call.args[0],
    )
    constants = {"i": sympy.I, "e": sympy.E}
    return parsed.xreplace({s: constants.get(str(s), sympy.Symbol(str(s))) for s in parsed.free_symbols})


@contextlib.contextmanager
def _reading_gold() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise UnreadableGold from None


def _points(*expressions: Any) -> Iterator[dict[Any, Any]]:
    """Values for the variables. Negative ones tell `|x|` from `x`, but would trip the laws of roots and logarithms."""
    symbols = set().union(*(expression.free_symbols for expression in expressions))
    scales = [1, Fraction(1, 5), 7] + [-1, -7] * any(e.has(sympy.Abs, sympy.Max, sympy.Min) for e in expressions)
    for point, scale in enumerate(scales if symbols else [1]):
        yield {s: sympy.Rational(*(scale * variable_value(str(s), point)).as_integer_ratio()) for s in symbols}


def _value(expression: Any, point: dict[Any, Any]) -> Any:
    """Exact if rational, else to 60 digits. None if it is not a finite number."""
    exact = expression.xreplace(point).doit()
    exact = exact.replace(  # the real cube root of a negative number, as at school
        lambda part: part.is_Pow and part.base.is_negative and part.exp.is_Rational and part.exp.q % 2 == 1,
        lambda power: (-1) ** power.exp.p * (-power.base) ** power.exp,
    )
    value = exact if exact.is_Rational else exact.evalf(_DIGITS)
    return value if value.is_number and value.is_finite else None


def _close(a: Any, b: Any, tolerance: Fraction = Fraction(0)) -> bool:
    """Relative, so that tiny values differ."""
    allowed = sympy.Rational(tolerance.numerator, tolerance.denominator)
    if not (a.is_Rational and b.is_Rational):
        allowed += max(abs(a), abs(b)) / 10 ** (_DIGITS - 15)
        if a == 0 or b == 0:  # a sum that cancels comes out as a speck with no significant digit
            speck = sympy.Add(a, b)
            return bool(abs(speck) <= allowed) or not speck.is_comparable or getattr(speck, "_prec", 2) <= 1
    return bool(abs(a - b) <= allowed)


class SympyAlgebra:
    def same_value(self, gold: str, answer: str, tolerance: Fraction) -> bool:
        with _reading_gold():
            expected = _expression(gold)
        try:
            given = _expression(answer)
        except Unreadable:
            return False
        for point in _points(expected, given):
            a, b = _value(expected, point), _value(given, point)
            if a is None or b is None:
                return a is b and sympy.simplify(expected - given) == 0
            if not _close(a, b, tolerance):
                return False
        return True

    def same_relation(self, gold: Sequence[str], answer: Sequence[str], *, keep_sign: bool) -> bool:
        with _reading_gold():
            expected = _expression(gold[0]) - _expression(gold[1])
        try:
            given = _expression(answer[0]) - _expression(answer[1])
        except Unreadable:
            return False
        if not expected.free_symbols or expected.free_symbols != given.free_symbols:
            return False
        ratios = [_value(expected / given, point) for point in _points(expected, given)]
        if any(ratio is None or ratio == 0 for ratio in ratios):
            return sympy.simplify(expected - given) == 0
        return all(_close(ratios[0], ratio) for ratio in ratios) and (not keep_sign or bool(ratios[0].is_positive))

    def same_set(self, gold: str, answer: str) -> bool:
        try:
            expected, given = _as_set(gold), _as_set(answer)
        except (Unreadable, NotImplementedError):  # their parts have been compared already, and differ
            return False
        return verify(expected, given, float_rounding=30, timeout_seconds=None, raise_on_error=True)


def _as_set(text: str) -> Any:
    parsed = _parse(re.sub(r"\\backslash|(?<=\\mathbb\{R\}) ?-", r"\\setminus ", text))
    if isinstance(parsed, sympy.logic.boolalg.Boolean) and len(parsed.free_symbols) == 1:
        parsed = parsed.as_set()
    if not isinstance(parsed, sympy.Set):
        raise Unreadable
    return parsed.doit()
