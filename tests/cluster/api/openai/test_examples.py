"""The examples that use the `openai` package, run as a user would, on the real model."""

import re
import subprocess
import sys

import pytest

from tests.checkout import ROOT
from tests.cluster.server import Server
from tests.models import real_model

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    def run(name):
        ran = subprocess.run([sys.executable, EXAMPLES / name, server.url], capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        print(ran.stdout)
        return ran.stdout

    with Server(real_model(), tmp_path_factory.mktemp("server")) as server:
        server.ready()
        yield run


def test_the_second_turn_of_the_chat_finds_the_first_in_the_cache(run):
    (_, first_prompt), (second_cached, _) = re.findall(r"\[(\d+) of (\d+) tokens cached\]", run("chat.py"))
    assert int(second_cached) > int(first_prompt)


def test_structured_output(run):
    assert re.fullmatch(r"Capital\(city='Paris', continent='\w+'\)\n(Red|Green|Blue)\n", run("structured_output.py"))


def test_tool_calls(run):
    call, _, answer = run("tool_calls.py").partition("\n")
    assert call == 'get_temperature {"city": "Oslo"}'
    assert answer.strip()
