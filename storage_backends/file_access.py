"""Keeps the machine's other users out of the file store. One who can read its pages can recover prompts, and one who
can write them can change answers. The folder's group is left to its owner, who may mean to share the store.
"""

import os
import stat
from pathlib import Path


def make_private(folder: str) -> None:
    """Closes the folder to other users, or raises if they could have planted it or cannot be shut out."""
    for path in {Path(folder), Path(folder).resolve()}:
        for step in (path, *path.parents):
            if step.parent.stat().st_mode & stat.S_IWOTH and step.lstat().st_uid not in (0, os.geteuid()):
                raise PermissionError(
                    f"{step} belongs to another user, and anyone may write to {step.parent}, so its pages cannot be "
                    "trusted; give the file store another path"
                )
    mode = stat.S_IMODE(os.stat(folder).st_mode)
    if mode & stat.S_IRWXO:
        try:
            os.chmod(folder, mode & ~stat.S_IRWXO)
        except PermissionError:
            raise PermissionError(f"{folder} is open to every user; have its owner run chmod o= on it") from None
