"""Functions for argparse's `type`, shared by `bench` and `plan`."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path


def listed(read: Callable[..., object], **limits: int) -> Callable[[str], list[object]]:
    """Makes the type of a comma list, without repeats. Each item goes to `read`, with `limits`."""

    def read_list(text: str) -> list[object]:
        if re.search(r",0\d", text):
            raise argparse.ArgumentTypeError(f"a comma separates values, so write {text!r} without it")
        return list(dict.fromkeys(read(each.strip(), **limits) for each in text.split(",")))

    return read_list


def whole_number(text: str, most: int = 1 << 20, least: int = 1) -> int:
    if not re.fullmatch(r"\d{1,9}", text) or not least <= int(text) <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most:,}")
    return int(text)


def positive_number(text: str) -> float:
    if not re.fullmatch(r"\d{1,9}(\.\d{1,9})?|\.\d{1,9}", text) or not float(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, like 2 or 0.5")
    return float(text)


def output_path(text: str) -> Path:
    """Checks the path at once, rather than after a sweep that may take minutes."""
    path = Path(os.path.expanduser(text))
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {path.parent} is not a folder")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written")
    return path


def chart_path(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} should end in one of .png, .svg, .pdf")
    return output_path(text)
