"""What a replica tells routers about the pages that it holds."""

from msgspec import Struct


class PageEvents(Struct, frozen=True, tag=True):
    sequence: int
