"""Config files as people save them."""

import pytest

from spillover.errors import ConfigError
from spillover.options.config_file import parse, read_file

pytestmark = pytest.mark.quick

YAML = """\
# Café
tp-size: 2
extra:
  max_size: 4GB
  threads: 4
"""
JSON = '{\n\t"tp_size": 2,\n\t"extra": {\n\t\t"max_size":"4GB",\n\t\t"threads": 4\n\t}\n}\n'


def read(tmp_path, data):
    (tmp_path / "config").write_bytes(data)
    return read_file(str(tmp_path / "config"))


@pytest.mark.parametrize(
    "data",
    [
        *(YAML.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")),
        *(JSON.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        *(
            YAML.replace(*change).encode()
            for change in [
                ("\n", "\r\n"),
                ("\n", "\r"),
                ("\n", " \t\n\n"),
                ("  ", "\t"),
                (": 2", ":\t'2'"),
                ("tp-size", "empty:\ntp-size"),
            ]
        ),
        f"---\n{YAML}".encode(),
        f"# \u201ca\xa0comment\u201d\n{YAML}".encode(),
        JSON.replace("4\n", "4,\n").encode(),
    ],
)
def test_files_load_alike_however_they_were_saved(tmp_path, data):
    assert read(tmp_path, data) == {"tp_size": "2", "extra": {"max_size": "4GB", "threads": 4}}


@pytest.mark.parametrize("data", [b"", b"\n", b"\xef\xbb\xbf", b"# nothing\n", b"---\n", b"{}", b"section:\n"])
def test_an_empty_file_sets_nothing(tmp_path, data):
    assert read(tmp_path, data) == {}


@pytest.mark.parametrize("text", ["0123456", "1.10", "no", "12e45", "2025-01-01", "10:30"])
def test_a_value_means_what_it_would_as_a_flag(text):
    assert parse(f"revision: {text}", "") == {"revision": text}


def test_only_the_outermost_keys_are_respelt():
    assert parse("a-b: {x-api-key: k}", "") == {"a_b": {"x-api-key": "k"}}


def test_only_json_literals_are_typed_further_in():
    values = parse('x: [1, 0.5, 1e3, True, null, "1", 010, no, 2025-01-01, "\\ud83c\\udf89"]', "", typed=True)["x"]
    assert list(map(repr, values)) == list(map(repr, [1, 0.5, 1e3, True, None, "1", "010", "no", "2025-01-01", "🎉"]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"port: 1\nport: 2", "line 2: port is given twice"),
        (b"tp-size: 1\ntp_size: 2", "line 2: tp_size is given twice"),
        (b'{"x": {"path": 1,\n"path": 2}}', "line 2: path is given twice"),
        (b"port = 1", "line 1: expected settings"),
        (b"- port", "line 1: expected settings"),
        (b"port: 1\n---\nport: 2", "line 2: found another document"),
        (b"[a]: 1", "line 1: a key must be a name"),
        (b"a: 1\n  b: 2", "line 2"),
        (b"x:\n\ta: 1\n  b: 2", "line 3: .*tabs"),
        ("\nname: café".encode("cp1252"), "line 2: this is not UTF-8"),
        ("name: \u201cx\u201d".encode(), "line 1: curly quotes"),
        (YAML.encode("cp1252"), "line 1: this is not UTF-8"),
        (YAML.replace(" ", "\xa0").encode(), "no-break spaces"),
        (YAML.replace("  ", "\xa0\xa0").encode(), "line 4: .*no-break spaces"),
        ("port: 1\xa0".encode(), "line 1: .*no-break spaces"),
        (f"// exported\n{JSON}".encode(), "a comment starts with #"),
        (b"PK\x03\x04", "not YAML or JSON"),
        (b"a: &a [*a]", "nested too deeply"),
        pytest.param(b"#" * 2**21, "too large", id="huge"),
    ],
)
def test_a_faulty_file_is_refused_with_the_place_and_the_cause(tmp_path, data, message):
    with pytest.raises(ConfigError, match=f"/config.*{message}"):
        read(tmp_path, data)


def test_a_syntax_error_does_not_quote_secrets():
    with pytest.raises(ConfigError) as raised:
        parse('{"url": "valkey://:hunter2@localhost" "ttl": 1}', "extra")
    assert "hunter2" not in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"cannot read .*absent\.yaml: No such file"):
        read_file(str(tmp_path / "absent.yaml"))
