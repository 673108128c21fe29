"""A schema's numbers. llguidance reads them as doubles, and its ranges are exact only if both ends are inclusive."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

from spillover.workers.grammar.schemas.probe import as_parsed

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")

_INT64_MAX = 2**63 - 1  # llguidance's ranges reach no further than this, with either sign
# A double keeps 15 digits, and llguidance parses them exactly down to 1e-22.
_DOWN, _UP = (Context(prec=15, Emin=-8, rounding=rounding) for rounding in (ROUND_FLOOR, ROUND_CEILING))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_read_exactly(value: Any) -> bool:
    """Whether every number in a JSON value comes through llguidance's parser and printer unchanged."""
    if isinstance(value, dict | list):
        return all(map(is_read_exactly, value.values() if isinstance(value, dict) else value))
    if not is_number(value) or (abs(value) <= 2**53 and value % 1 == 0):
        return True
    if isinstance(value, int):
        return abs(value) <= _INT64_MAX and float(value) == value
    return bool(as_parsed(value) == value and (abs(value) < 2**53 or _decimal(value) == value))


def is_exact_divisor(value: float) -> bool:
    """llguidance scales a `multipleOf` to an integer in doubles, and keeps ten times a remainder in 32 bits."""
    scaled, scale = value, 1
    while scaled % 1:
        scaled, scale = scaled * 10, scale * 10
    return scaled == _decimal(value) * scale and 10 * scaled + 9 * scale < 2**32


def tighten_bounds(node: dict[str, Any]) -> None:
    """Moves each bound that llguidance would get wrong just inside its range, and makes it inclusive.

    An exclusive bound needs that even where it is read exactly: a client parses 0.99999999999999999 as 1.
    """
    is_integer = node.get("type") == "integer"
    for keyword in [keyword for keyword in BOUNDS if keyword in node]:
        bound, is_upper, is_exclusive = node[keyword], keyword.endswith("aximum"), keyword.startswith("exclusive")
        if is_integer and keyword == "maximum" and bound >= _INT64_MAX:
            node[keyword] = _INT64_MAX  # As a double it is one more, but llguidance's cast to an integer saturates.
            continue
        if abs(bound) < 1e18 and is_read_exactly(bound) and (not is_exclusive or (is_integer and abs(bound) < 2**52)):
            continue
        del node[keyword]
        if is_upper:
            inner = _DOWN.next_minus(_DOWN.plus(_decimal(min(bound, _INT64_MAX))))
        else:
            inner = _UP.next_plus(_UP.plus(_decimal(max(bound, -_INT64_MAX))))
        ranges: list[dict[str, Any]] = [{"maximum" if is_upper else "minimum": float(inner)}]
        if is_upper == (inner > 0) and (shorter := _truncations(inner)):  # llguidance's range up to 0.99 omits 0.9.
            ranges.append({"enum": shorter})
        node.setdefault("allOf", []).append({"anyOf": ranges})


def _truncations(number: Decimal) -> list[float]:
    whole, _, fraction = f"{number:f}".partition(".")
    return [float(f"{whole}.{fraction[:length]}") for length in range(1, len(fraction)) if fraction[length - 1] != "0"]


def _decimal(number: float) -> Decimal:
    return Decimal(repr(number))
