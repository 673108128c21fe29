"""The status page in a real Chromium, on real servers."""

import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.cluster.outage import store_outage
from tests.cluster.server import HollowServer, Server
from tests.servers import require

USER, ADMIN = "sk-user-Xq1", "sk-admin-Kp4"
MARKUP = '<img src=x onerror="document.title=1"></script><b>bold</b> &amp;'
OFFLINE = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --disable-gpu"

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """For this module only: Playwright keeps an event loop running in the main thread."""
    chromium = require(shutil.which("chromium"), "chromium is not installed")
    arguments = [*OFFLINE.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def page(browser):
    """Fails its test if a script raised, or the policy had to block anything."""
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        page, complaints = context.new_page(), []
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda said: "Failed to load" in said.text or complaints.append(said.text))
        yield page
        assert complaints == []


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    """Two replicas with keys, and markup in the names of the model and the store. Its own client is the admin."""
    folder = tmp_path_factory.mktemp("page") / "<i>"
    folder.mkdir()
    options = "--dp-size", 2, "--router-policy", "least_loaded", "--api-key", USER, "--admin-api-key", ADMIN
    with Server(tiny, folder, *options, "--served-model-name", MARKUP) as server:
        server.ready().http.headers["Authorization"] = f"Bearer {ADMIN}"
        yield server


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


def open_with(page, server, key):
    page.goto(server.url)
    enter_key(page, key)
    expect(page.get_by_role("status")).to_have_text("serving")


def ask(page, prompt):
    """Returns the answer's entry, once it has ended."""
    page.get_by_label("Try a prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator("#answers li").first


def sources(entry):
    return {name: int(count) for name, count in map(str.split, entry.locator(".legend > *").all_inner_texts())}


def test_the_page_holds_no_data_and_asks_for_a_key(page, guarded):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    reply = page.goto(guarded.url)
    assert reply.headers["content-security-policy"].startswith("default-src 'none'")
    assert "bold" not in reply.text()
    expect(page.get_by_role("status")).to_have_text("needs a key")

    for key, complaint in ("sk-wrong", "does not know that key"), ("sk-\u2026", "only ASCII"):
        enter_key(page, key)
        expect(page.locator("#key-reason")).to_contain_text(complaint)
        expect(page.locator("main")).to_be_hidden()
    enter_key(page, USER)
    expect(page.locator("#replicas .pill")).to_have_text(["ready", "ready"])
    page.reload()
    expect(page.locator("#model")).to_have_text(MARKUP)
    assert set(urls) == {f"{guarded.url}/", f"{guarded.url}/status"}
    assert USER not in page.content()


def test_the_prompt_box_and_the_charts_show_each_tier(page, guarded):
    open_with(page, guarded, USER)
    prompt = "Each tier in turn should hold this prompt, which fills a few pages."
    (total,) = sources(ask(page, prompt)).values()
    assert sources(ask(page, prompt)) == {"Device": total - 1, "Computed": 1}
    guarded.flush(tier="device")
    assert sources(ask(page, prompt)) == {"Host": total - 1, "Computed": 1}
    guarded.flush()
    entry = ask(page, prompt)
    stored = (total - 1) // 16 * 16
    assert sources(entry) == {"Store": stored, "Computed": total - stored}
    expect(entry).to_contain_text(re.compile(r"Replica 0, first token in [\d.]+ m?s"))
    expect(entry.locator(".answer")).not_to_be_empty()

    for tier in "device", "host", "storage":
        tokens = guarded.metric("cached_tokens_total", cache_source=tier)
        share = int(100 * tokens / guarded.metric("prompt_tokens_total") + 0.5)
        expect(page.locator(f"#hits-legend .{tier} b")).to_have_text(f"{share}%")
        expect(page.locator(f"#hits .{tier}").first).to_be_visible()
    expect(page.locator("#first-tokens .p50").first).to_be_visible()
    guarded.assert_clean()
    pool = guarded.replicas()[0]["pages"]["device"]
    expect(page.locator("#replicas td").nth(5)).to_contain_text(
        f"{int(100 * pool['cached'] / pool['total'] + 0.5)}% of"
    )
    expect(page.locator("#store-state")).to_have_text("up")


def test_markup_stays_text_and_a_refusal_is_shown(page, guarded):
    open_with(page, guarded, USER)
    expect(ask(page, MARKUP).locator(".question")).to_have_text(MARKUP)
    expect(ask(page, "long " * 5000).locator(".error")).to_contain_text("context length")
    assert page.title() == f"{MARKUP} · Spillover"
    assert page.locator("img, #model *, .question *").count() == 0


def test_a_store_that_is_down_is_shown_and_only_an_admin_sees_why(page, guarded):
    open_with(page, guarded, USER)
    with store_outage(guarded):
        guarded.complete([10] * 40, 1, model=MARKUP)
        expect(page.locator("#store-state")).to_contain_text("down")
        as_user = guarded.http.get("/status", headers={"Authorization": f"Bearer {USER}"}).json()
        assert as_user["store"]["last_error"] is None
        assert "node" not in as_user["replicas"][0]

        page.get_by_role("button", name="Key").click()
        enter_key(page, ADMIN)
        expect(page.locator("#store .error")).to_contain_text("<i>/store")
    expect(page.locator("#store-state")).to_have_text("up")


def test_with_no_keys_it_follows_a_stopped_answer_a_lost_replica_and_the_servers_end(page, tiny, tmp_path):
    with HollowServer(tiny, tmp_path, step_s=1) as server:
        page.goto(server.ready().url)
        expect(page.locator("#store")).to_contain_text("No store is attached")
        expect(page.locator("#key-form")).to_be_hidden()

        page.get_by_label("Try a prompt").fill("slowly")
        page.keyboard.press("Control+Enter")
        expect(page.locator("#replicas td").nth(2)).to_have_text("1")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#answers")).to_contain_text("Stopped.")
        server.assert_clean()

        server.broken.touch()
        os.kill(server.replicas()[0]["pids"][0], signal.SIGKILL)
        expect(page.get_by_role("status")).to_have_text("no replica")
        expect(page.locator("#replicas .error")).to_contain_text(re.compile(r"Failed .*: \w"))
    expect(page.get_by_role("status")).to_have_text("unreachable")
