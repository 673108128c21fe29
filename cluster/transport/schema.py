"""A digest of how a msgspec type is encoded, from which the wire's version is derived.

The digest covers tags, and the name, place, type and default of every field, however deeply nested. It leaves out what
never reaches the wire, such as docstrings and the names of untagged classes.
"""

from blake3 import blake3
from msgspec import NODEFAULT, inspect, msgpack


def schema_digest(annotation: object) -> str:
    return blake3(repr(_describe(inspect.type_info(annotation))).encode()).hexdigest(length=6)


def _describe(kind: inspect.Type) -> object:
    """Uses builtin values only, so that the digest does not depend on msgspec's own classes, which gain fields."""
    parts: list[object] = []
    match kind:
        case inspect.StructType():
            parts = [kind.tag_field, kind.tag, kind.array_like, *map(_describe_field, kind.fields)]
        case inspect.DataclassType() | inspect.NamedTupleType() | inspect.TypedDictType():
            parts = [*map(_describe_field, kind.fields)]
        case inspect.UnionType():
            parts = [*sorted(map(_describe, kind.types), key=repr)]
        case inspect.CollectionType():
            parts = [_describe(kind.item_type)]
        case inspect.TupleType():
            parts = [*map(_describe, kind.item_types)]
        case inspect.DictType():
            parts = [_describe(kind.key_type), _describe(kind.value_type)]
        case inspect.LiteralType():
            parts = [*sorted(kind.values, key=repr)]
        case inspect.EnumType():
            parts = [member.value for member in kind.cls]
        case inspect.Metadata():
            return _describe(kind.type)
    return type(kind).__name__, parts


def _describe_field(field: inspect.Field) -> object:
    """The default matters because a struct with `omit_defaults` leaves it to the receiver to fill in."""
    default = field.default if field.default_factory is NODEFAULT else field.default_factory()
    return field.encode_name, _describe(field.type), None if default is NODEFAULT else msgpack.encode(default)
