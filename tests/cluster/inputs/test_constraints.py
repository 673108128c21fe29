"""The router's check of a constraint does bounded work, whatever it is given."""

import pytest

from spillover.cluster.inputs.constraints import MAX_CONSTRAINT_LENGTH, check_constraint
from spillover.errors import RequestError

pytestmark = pytest.mark.quick


def test_a_schema_is_refused_before_it_is_written_out():
    schema = {}
    for _ in range(40):
        schema = {"anyOf": [schema] * 10}
    with pytest.raises(RequestError, match="the limit is 1048576"):
        check_constraint(schema, None, None, None)


def test_a_schema_of_exactly_the_limit_is_taken():
    schema = {"enum": [1, [2.5, None], {"a": True}], "title": ""}
    schema["title"] = "x" * (MAX_CONSTRAINT_LENGTH - len(check_constraint(schema, None, None, None).text))
    assert len(check_constraint(schema, None, None, None).text) == MAX_CONSTRAINT_LENGTH


def test_a_byte_order_mark_is_no_part_of_a_schema_or_a_grammar():
    assert check_constraint("\ufeff{}\r\n", None, None, None).text == "{}"
    assert check_constraint(None, None, None, '\ufeffstart: "a"').text == 'start: "a"'
