"""The .proto, and the generated code that ships with it."""

import dataclasses
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from spillover.cluster.grpc.v1 import inference_pb2, inference_pb2_grpc
from spillover.cluster.inputs.params import SamplingParams
from tests.checkout import ROOT

FOLDER = Path("spillover/cluster/grpc/v1")


def test_the_generated_code_is_current(tmp_path):
    (tmp_path / FOLDER).mkdir(parents=True)
    shutil.copy(ROOT / FOLDER / "inference.proto", tmp_path / FOLDER)
    make = ["make", "--file", ROOT / "Makefile", "--assume-old", ".venv/.dev-installed"]
    subprocess.run([*make, "proto", f"BIN={Path(sys.executable).parent}"], cwd=tmp_path, check=True)

    def code(root):
        return {path.name: path.read_text() for path in (root / FOLDER).glob("*_pb2*")}

    assert len(code(tmp_path)) == 3
    assert code(ROOT) == code(tmp_path), "run `make proto`"


def test_an_install_asks_for_the_runtimes_that_the_generated_code_demands():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    protobuf = re.search(r"Protobuf Python Version: (\S+)", Path(inference_pb2.__file__).read_text())[1]
    assert {f"protobuf>={protobuf}", f"grpcio>={inference_pb2_grpc.GRPC_GENERATED_VERSION}"} <= set(required)


def test_the_proto_has_every_sampling_option_under_its_own_name():
    ours = {field.name for field in dataclasses.fields(SamplingParams)} - {"n"}  # which is the request's own field
    assert set(inference_pb2.SamplingParams.DESCRIPTOR.fields_by_name) == ours
