"""With a secret, whoever reaches the store can neither read a page nor change an answer."""

import ctypes
import stat
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from spillover.errors import ConfigError
from spillover.hicache.memory.layout import seal
from spillover.hicache.sidecar.keys import Keys
from spillover.hicache.store.secret import SECRET_VARIABLE, own_secret, parse_secret
from spillover.options import config_file
from spillover.options.flags import serve_options
from spillover.options.table import ServeOptions
from spillover.storage_backends.file import FileBackend
from spillover.storage_backends.mooncake import MooncakeBackend
from tests.engines import PAGE, ask, prompt, start
from tests.hicache.ranks import NUM_PAGES, PAGES, SECRET, Rank, names
from tests.servers import MooncakeServer

each_protection = pytest.mark.parametrize("protection", ["encrypt", "sign"])


@pytest.fixture
def files(tmp_path):
    return partial(FileBackend, {"path": str(tmp_path)})


def store_of(backend="file", extra=None, **options):
    options |= {"hicache_storage_backend": backend, "hicache_storage_backend_extra_config": extra}
    return ServeOptions.compose({"model": "m"}, options).store_config()


@each_protection
def test_pages_come_back_bit_for_bit_and_a_put_leaves_them_readable(files, tmp_path, protection):
    writer, reader = Rank(files, protection, seed=1), Rank(files, protection, seed=2)
    payloads = writer.payloads()
    writer.put()
    assert reader.hits() == NUM_PAGES
    assert reader.payloads() == writer.payloads() == payloads
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.kv"))
    assert {payload[:16] in stored for payload in payloads} == {protection == "sign"}


@each_protection
def test_an_object_that_was_changed_replayed_or_made_without_the_secret_is_damaged(files, tmp_path, protection):
    rank = Rank(files, protection)
    rank.store.batch_set(names("")[:1], [0])
    (key, other), path_of = sorted(rank.backend.list_keys("")), lambda key: tmp_path / rank.backend.path_of(key)
    sound = path_of(key).read_bytes()
    checksummed = memoryview(bytearray(sound))
    seal(key, checksummed)
    flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in [0, *range(511, len(sound))]]
    for forged in [*flipped, path_of(other).read_bytes(), checksummed, sound[:-1]]:
        path_of(key).write_bytes(forged)
        assert rank.store.batch_get(names("")[:1], [0]) == (0, True)
    path_of(key).write_bytes(sound)
    assert rank.store.batch_get(names("")[:1], [0]) == (1, False)


@each_protection
def test_without_the_secret_no_part_of_a_key_can_be_worked_out(files, protection):
    rank, plain = Rank(files, protection), Rank(files)
    rank.put("support")
    rank.clear("sales")
    parts = {part for key in rank.backend.list_keys("") for part in key.split("/")} - {"0", "1"}
    keys = Keys(plain.layout.root)
    assert not parts & {keys.model, keys.tenant("support"), keys.tenant("sales"), *map(bytes.hex, names("support"))}
    assert plain.hits("support") == Rank(files, protection, secret="another secret entirely").hits("support") == 0


def test_a_server_with_a_secret_reads_no_page_that_anyone_could_have_written(files):
    Rank(files).put()
    assert Rank(files, "encrypt").hits() == Rank(files, "sign").hits() == 0


def test_signing_a_page_again_does_not_change_it_under_a_put_that_is_sending_it(files):
    rank = Rank(files, "sign")
    rank.put()
    pool = bytes(rank.memory)
    rank.put()
    assert rank.memory == pool


def test_mooncake_fetches_into_the_host_pool_and_puts_signed_pages_from_it():
    class Spy:
        def __init__(self, client):
            self._client, self.pointers = client, {}

        def __getattr__(self, name):
            def call(*args):
                if name in ("batch_put_from", "batch_get_into"):
                    self.pointers.setdefault(name, []).extend(args[1])
                return getattr(self._client, name)(*args)

            return call

    with MooncakeServer() as server:
        for protection in "sign", "encrypt":
            rank = Rank(partial(MooncakeBackend, server.settings), protection)
            rank.backend._store = spy = Spy(rank.backend._store)
            rank.put()
            assert rank.hits() == NUM_PAGES
            rank.backend.close()
            objects = [rank.layout.object(rank.memory, head, page) for page in PAGES for head in (0, 1)]
            in_pool = [ctypes.addressof(ctypes.c_char.from_buffer(each)) for each in objects]
            assert spy.pointers["batch_get_into"] == in_pool
            assert (spy.pointers["batch_put_from"] == in_pool) == (protection == "sign")


def test_an_attached_store_has_the_secret_and_a_replayed_object_is_a_counted_miss(tiny, tiny_reference, tmp_path):
    tokens = prompt("replayed", 2 * PAGE + 1)
    with start(tiny, store_secret=SECRET) as engine:
        engine.attach_store("file", {"path": tmp_path})
        assert ask(engine, tiny_reference, tokens) == {}
        engine.flush_cache()
        paths = sorted(tmp_path.rglob("*.kv"))
        objects = [path.read_bytes() for path in paths]
        assert all(b"encrypt" in each[-64:] for each in objects)
        assert engine.status().cache.store.size_bytes is not None
        for path, another in zip(paths, objects[1:] + objects[:1], strict=True):
            path.write_bytes(another)
        assert ask(engine, tiny_reference, tokens) == {}
        assert set(engine.status().cache.counters.storage_errors) == {"damaged"}
        engine.flush_cache()
        assert ask(engine, tiny_reference, tokens) == {"storage": 2 * PAGE}


def test_a_secret_is_made_only_for_a_store_that_spillover_starts_or_on_request():
    pytest.importorskip("mooncake")
    lasting = {"master_server_address": "127.0.0.1:50051"}
    assert (store_of("mooncake").protection, store_of("mooncake").secret) == ("encrypt", own_secret())
    assert store_of("mooncake", lasting | {"protection": "sign"}).secret == own_secret()
    for store in store_of(), store_of("mooncake", lasting), store_of("mooncake", {"protection": "none"}):
        assert (store.protection, store.secret) == ("none", None)


def test_servers_that_start_together_make_one_secret_that_only_their_user_reads(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadPoolExecutor(16) as threads:
        made = set(threads.map(lambda _: own_secret(), range(16)))
    path = tmp_path / "spillover" / "store-secret"
    assert made == {parse_secret(path.read_text(), "the file")}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_secret_that_was_copied_by_hand_is_closed_to_others_and_never_misread(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (path := tmp_path / "spillover" / "store-secret").parent.mkdir()
    path.write_text(f"{SECRET}\r\n", encoding="utf-8-sig")
    path.chmod(0o644)
    assert (own_secret(), stat.S_IMODE(path.stat().st_mode)) == (parse_secret(SECRET, ""), 0o640)
    path.write_text(SECRET, encoding="utf-16")
    with pytest.raises(ConfigError, match="store-secret is not UTF-8"):
        own_secret()


@pytest.mark.parametrize("variable", ["SPILLOVER_STORE_SECRET_FILE", "SPILLOVER_STORAGE_SECRET", "SPILLOVER_SECRET"])
def test_a_near_spelling_of_the_variable_is_refused(variable, monkeypatch):
    monkeypatch.setenv(variable, SECRET)
    with pytest.raises(ConfigError, match=f"^{variable} would set no secret"):
        store_of()


def test_the_variable_and_the_option_give_the_same_secret_and_it_is_never_shown(monkeypatch):
    given = store_of(store_secret=SECRET)
    monkeypatch.setenv(SECRET_VARIABLE, f"\ufeff{SECRET}\r\n")
    assert store_of() == given
    options = ServeOptions.compose({"model": "m"})
    config = options.server_config()
    assert config.replica.cache.store_secret == given.secret
    shown = f"{options!r} {config!r} {config.options}"
    assert not any(form in shown for form in (SECRET, repr(given.secret.key), given.secret.key.hex()))


@pytest.mark.parametrize("value", ["", " ", "hunter2", "${SPILLOVER_STORE_SECRET}", "$(openssl rand -hex 32)"])
def test_a_secret_that_is_empty_short_or_unexpanded_is_refused(value, monkeypatch):
    with pytest.raises(ConfigError, match=r"^store-secret") as refusal:
        store_of(store_secret=value)
    assert "hunter2" not in str(refusal.value)
    monkeypatch.setenv(SECRET_VARIABLE, value)
    with pytest.raises(ConfigError, match=f"^{SECRET_VARIABLE}"):
        store_of()


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: config_file.parse("store-secret:\nport: 1", "file"), "store-secret has no value"),
        (lambda: serve_options(["serve", "m", "--store-secret", SECRET]), SECRET_VARIABLE),
        (lambda: serve_options(["serve", "--store-secret", SECRET, "m"]), SECRET_VARIABLE),
        (lambda: store_of(extra={"store-secret": SECRET}), "an option of its own"),
        (lambda: store_of(extra={"protection": SECRET}), "encrypt, sign or none"),
        (lambda: store_of(extra={"protecton": "sign"}), "did you mean 'protection'"),
    ],
)
def test_a_secret_in_the_wrong_place_is_refused_and_not_repeated(mistake, complaint):
    with pytest.raises(ConfigError, match=complaint) as refusal:
        mistake()
    assert SECRET not in str(refusal.value)
