import math

import pytest

from spillover.errors import ConfigError
from spillover.units import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        *((text, 4 * 10**9) for text in ("4GB", "4 gb", "4g", " 4G ")),
        *((text, 4 << 30) for text in ("4GiB", "4 gib", "4Gi")),
        ("1.5KiB", 1536),
        (".5MB", 500_000),
        ("2TB", 2 * 10**12),
        ("12", 12),
    ],
)
def test_sizes_as_people_write_them(text, size_bytes):
    assert parse_size(text, "size") == size_bytes


@pytest.mark.parametrize(("value", "size_bytes"), [(2, 2000), (0.5, 500), ("2", 2000), ("2B", 2), ("2KiB", 2048)])
def test_only_a_bare_number_takes_the_callers_unit(value, size_bytes):
    assert parse_size(value, "size", bare_unit_bytes=1000) == size_bytes


@pytest.mark.parametrize("value", ["", "GB", "-1GB", "1,5GB", "4 GiBs", "9" * 400, -1, math.nan, math.inf, True, None])
def test_anything_else_is_refused_with_its_key(value):
    with pytest.raises(ConfigError, match=r"^max_size: .* is not a size"):
        parse_size(value, "max_size")


@pytest.mark.parametrize(
    ("size_bytes", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1024, "1.0 KiB"), (3 << 29, "1.5 GiB"), (1 << 40, "1.0 TiB")],
)
def test_sizes_are_shown_in_binary_units(size_bytes, text):
    assert format_size(size_bytes) == text
