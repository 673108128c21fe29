"""Certificate files at start-up. `test_access.py` serves with them."""

from pathlib import Path

import pytest

from spillover.cluster.tls import certified_names
from spillover.errors import ConfigError
from spillover.options.flags import serve_options
from tests.cluster.certificates import issue


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = issue(tmp_path, "ca")
    issue(tmp_path, "good", ["llm.test", "127.0.0.1"], by=authority)
    issue(tmp_path, "old", ["llm.test"], by=authority, days=-1)
    issue(tmp_path, "locked", password=b"secret")
    Path("junk").write_bytes(bytes(range(256)))
    Path("empty").touch()


def configure(line):
    return serve_options(["serve", "m", *line.split()]).server_config().access


def test_the_files_are_named_in_full_for_a_router_in_another_folder(tmp_path):
    access = configure("--ssl-certfile good.pem --ssl-keyfile good.key --ssl-ca-certs ca.pem --ssl-cert-reqs 2")
    expected = [str(tmp_path / name) for name in ("good.pem", "good.key", "ca.pem")]
    assert [access.certfile, access.keyfile, access.client_ca_file] == expected


def test_one_file_may_hold_the_key_and_the_chain():
    Path("all.pem").write_text("".join(Path(n).read_text() for n in ("good.key", "good.pem", "ca.pem")), newline="\r\n")
    assert certified_names(configure("--ssl-certfile all.pem")) == ["llm.test", "127.0.0.1"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--ssl-certfile absent", "ssl-certfile: cannot read .*absent: No such file"),
        ("--ssl-certfile good.pem --ssl-keyfile .", "ssl-keyfile: cannot read .*: Is a directory"),
        *((f"--ssl-certfile {name}", f"{name} holds no certificate") for name in ("junk", "empty")),
        ("--ssl-certfile good.key --ssl-keyfile good.pem", "ssl-certfile: .*good.key holds no certificate"),
        ("--ssl-certfile good.pem", "good.pem holds no private key.*ssl-keyfile"),
        ("--ssl-certfile good.pem --ssl-keyfile junk", "junk holds no private key"),
        ("--ssl-certfile good.pem --ssl-keyfile ca.key", "ca.key is not the key of the certificate"),
        ("--ssl-certfile locked.pem --ssl-keyfile locked.key", "locked.key is encrypted"),
        ("--ssl-certfile old.pem --ssl-keyfile old.key", "old.pem has expired"),
        ("--ssl-certfile good.pem --ssl-keyfile good.key --ssl-ca-certs junk", "ssl-ca-certs: .*junk holds no"),
        ("--ssl-keyfile good.key", "ssl-keyfile needs ssl-certfile"),
        ("--ssl-ca-certs ca.pem", "ssl-ca-certs needs ssl-certfile"),
        ("--ssl-certfile good.pem --ssl-keyfile good.key --ssl-cert-reqs 2", "2 with ssl-ca-certs"),
    ],
)
def test_a_bad_file_is_named_before_anything_loads(line, cause):
    with pytest.raises(ConfigError, match=cause):
        configure(line)
