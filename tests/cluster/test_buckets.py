import pytest

from spillover.cluster.buckets import parse_bounds


@pytest.mark.parametrize(
    ("rule", "bounds"),
    [
        ("default", None),
        (["default"], None),
        ("tse 1000 2 8", (984, 992, 996, 998, 1000, 1002, 1004, 1008, 1016)),
        (["tse", 10, 4, 3], (0, 6, 10, 14, 26)),
        ("custom 100 10 10 1e3", (10, 100, 1000)),
        (["customer", "5"], (5,)),
        ([0.1, "0.5 2"], (0.1, 0.5, 2)),
        (3, (3,)),
    ],
)
def test_a_rule_gives_its_bounds(rule, bounds):
    assert parse_bounds(rule) == bounds


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ("tse 1000 2", "three numbers"),
        ("tse 1000 1 8", "BASE above 1"),
        ("tse 1000 2 0", "whole COUNT"),
        ("tse 1000 2 2.5", "whole COUNT"),
        ("tse 1000 2 1e18", "whole COUNT"),
        ("tse 1000 1e200 8", "overflow"),
        ("custom", "from 1 to 256"),
        ("", "from 1 to 256"),
        (list(range(257)), "from 1 to 256"),
        ("default 5", "should be `default`"),
        ("linear 1 2", "should be `default`"),
        ("1,000", "spaces between"),
        ([True], "should be `default`"),
        ({"custom": 1}, "should be `default`"),
        *((word, "finite numbers from 0 up") for word in ("-1", "nan", "inf")),
    ],
)
def test_a_bad_rule_is_explained(rule, complaint):
    with pytest.raises(ValueError, match=complaint):
        parse_bounds(rule)
