"""The first replica's process starts before the command knows whether it is needed."""

import subprocess
import sys

import psutil

from spillover import cli


def test_it_starts_before_anything_slow_is_imported():
    program = "import sys, spillover.cli, spillover.cluster.launch.standby; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert not {"asyncio", "msgspec", "pydantic", "spillover.options"} & set(imported.split())


def test_a_mistake_in_the_options_leaves_no_process():
    before = psutil.Process().children()
    assert cli.main(["serve", "m", "--no-such-option"]) == 2
    assert set(psutil.Process().children()) <= set(before)
