import subprocess
import sys
from typing import Literal

import pytest
from msgspec import defstruct

from spillover.cluster.transport import wire
from spillover.cluster.transport.schema import schema_digest

pytestmark = pytest.mark.quick

FIELDS = [("a", int, 0), ("b", int, 0)]


def digest(fields=FIELDS, name="Inner", **options):
    """The digest of a message in which a struct with these fields is nested deeply."""
    inner = defstruct(name, fields, **{"array_like": True} | options)
    return schema_digest(defstruct("Message", [("items", dict[str, list[tuple[int, inner | None]]])], tag=True))


def test_any_change_to_a_nested_struct_that_reaches_the_wire_changes_the_digest():
    kinds = float, int | None, list[int], list[str], dict[int, int], dict[str, int], Literal[0], Literal[0, 1]
    digests = [
        digest(),
        digest(FIELDS[:1]),
        digest([*FIELDS, ("c", int, 0)]),
        digest(FIELDS[::-1]),
        digest([("a", int, 1), FIELDS[1]]),
        digest([("a", int), FIELDS[1]]),
        digest(array_like=False),
        digest(tag=True),
        digest(tag="other"),
        *(digest([("a", kind), FIELDS[1]]) for kind in kinds),
    ]
    assert len(set(digests)) == len(digests)


def test_what_does_not_reach_the_wire_leaves_the_digest_alone():
    assert digest() == digest(name="Renamed") == digest(frozen=True) == digest(namespace={"__doc__": "Reworded."})
    assert schema_digest(int | str) == schema_digest(str | int)


def version_in_a_new_process(set_up=""):
    program = f"{set_up}\nfrom spillover.cluster.transport import wire\nprint(wire.VERSION.schema)"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.strip()


def test_processes_agree_on_the_version_until_a_struct_in_another_folder_gains_a_field():
    assert version_in_a_new_process() == wire.VERSION.schema
    add_a_field = """
from spillover.hicache import names
class Namespace(names.Namespace, frozen=True):
    added_by_this_test: str = ""
names.Namespace = Namespace
"""
    assert version_in_a_new_process(add_a_field) != wire.VERSION.schema
