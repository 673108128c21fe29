"""Counts a message's fields before it is parsed.

An empty entry of a list takes two bytes on the wire and dozens once parsed, and the parser holds the GIL throughout.
"""

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from spillover.errors import RequestError

MAX_WIRE_FIELDS = 2**17  # Each entry of a list or a map counts, but a packed list of numbers counts once.
MAX_PACKED_NUMBERS = 5 * 2**19  # a quarter more than the token ids that a call may have

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_CONTINUING_BYTES = bytes(range(0x80, 0x100))  # Any other byte ends a varint.
_SLICE_BYTES = 1 << 18  # Counting holds the GIL, so it goes a slice at a time.


def check_num_fields(data: bytes, descriptor: Descriptor) -> None:
    num_fields, num_packed, unread = 0, 0, [(descriptor, 0, len(data))]
    while unread:
        message, position, end = unread.pop()
        while position < end:
            if (num_fields := num_fields + 1) > MAX_WIRE_FIELDS:
                raise RequestError(f"the message has too many fields and entries; the limit is {MAX_WIRE_FIELDS}")
            tag, position = _varint(data, position)
            number, wire_type = divmod(tag, 8)
            if wire_type == _VARINT:
                _, position = _varint(data, position)
            elif wire_type == _LENGTH_DELIMITED:
                length, position = _varint(data, position)
                if (field := message.fields_by_number.get(number)) and field.message_type:
                    unread.append((field.message_type, position, position + length))
                elif field and field.is_packed:
                    num_packed += _num_varints(memoryview(data)[position : position + length])
                    if num_packed > MAX_PACKED_NUMBERS:
                        raise RequestError(f"the message has too many numbers; the limit is {MAX_PACKED_NUMBERS}")
                position += length
            elif wire_type in _FIXED_BYTES:
                position += _FIXED_BYTES[wire_type]
            else:
                raise DecodeError
        if position > end:
            raise DecodeError


def _num_varints(packed: memoryview) -> int:
    slices = (packed[start : start + _SLICE_BYTES] for start in range(0, len(packed), _SLICE_BYTES))
    return sum(len(bytes(each).translate(None, _CONTINUING_BYTES)) for each in slices)


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """Returns the varint's value, and the position after it."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError
