import base64
import uuid

import httpx
import pytest

from tests.support.browser import open_browser
from tests.support.chats import shop_server, user_says

ENTER, SHIFT, RELEASE, TAB, ESCAPE = "\ue007", "\ue008", "\ue000", "\ue004", "\ue00c"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shop")


@pytest.fixture(scope="module")
def url(folder):
    with shop_server("fastapi", folder) as server:
        yield server.url


@pytest.fixture
def page(browser, url):
    browser.chat = uuid.uuid4().hex
    browser.open(f"{url}/#{browser.chat}")
    yield browser
    assert [line for line in browser.complaints() if "Failed to load resource" not in line] == []


def send(page, text):
    page.evaluate("(text.value = arguments[0], form.requestSubmit())", text)


def until(page, selector, words):
    page.until(
        "[...document.querySelectorAll(arguments[0])].at(-1)?.textContent.includes(arguments[1])",
        selector,
        words,
    )


def until_idle(page):
    page.until("document.getElementById('stop').disabled")


def test_a_chat_with_a_line_break_and_an_approval_is_held_by_keyboard(page):
    page.type("#text", f"say one{SHIFT}{ENTER}{RELEASE}two{ENTER}")
    until(page, ".text", "one\ntwo")
    page.type("#text", f"call refund{ENTER}")
    until(page, ".status", "needs approval")
    until_idle(page)
    page.evaluate("document.querySelector('.tool summary').focus()")
    page.press(TAB)
    assert page.evaluate("document.activeElement.textContent") == "Approve"
    page.press(ENTER)
    until(page, ".text", "was refunded")
    assert page.each(".status") == ["done"]
    page.press(*"ponder", ENTER)
    until(page, ".ending", "Waiting for the model")
    page.press(ESCAPE)
    until(page, ".ending", "Stopped.")


def test_a_refused_message_leaves_the_answer_running_and_a_new_one_cuts_in(page):
    send(page, "call wait")
    until(page, ".status", "running")
    send(page, "x" * 100_001)
    until(page, "#notice", "too long")
    assert page.evaluate("[text.value.length, document.getElementById('stop').disabled]") == [100_001, False]
    assert page.each(".user") == ["call wait"]
    send(page, "call refund")
    until(page, ".status", "needs approval")
    assert page.each(".status") == ["cancelled", "needs approval"]
    send(page, "hang")
    until(page, ".status", "denied")
    page.click("#stop")
    until_idle(page)


def test_stop_in_the_same_instant_as_send_stops(page):
    for count in range(1, 4):
        page.evaluate("(text.value = 'hang', form.requestSubmit(), document.getElementById('stop').click())")
        page.until("document.querySelectorAll('.ending.stopped').length === arguments[0]", count)


def test_the_log_follows_the_text_until_the_reader_scrolls_up(page):
    send(page, "count")
    page.until("scroller.scrollTop > 100")
    height = page.evaluate("(scroller.scrollTop = 0, scroller.scrollHeight)")
    page.until("scroller.scrollHeight > arguments[0] + 150", height)
    assert page.evaluate("scroller.scrollTop") == 0
    page.click("#stop")


def test_another_tabs_turn_appears_and_can_be_stopped_and_earlier_chats_can_be_opened(page, url):
    body = {"id": page.chat, "messages": [user_says("hang From the other tab")]}
    with httpx.stream("POST", f"{url}/ai-sdk", json=body, trust_env=False, timeout=60) as other_tab:
        until(page, ".text", "From the other tab")
        page.click("#stop")
        assert b'"abort"' in other_tab.read()
    page.click("#new")
    page.until(f"!log.children.length && document.querySelector('nav a[href=\"#{page.chat}\"]')")
    page.click(f'nav a[href="#{page.chat}"]')
    until(page, ".ending", "Stopped.")


def test_a_failed_turn_is_still_there_after_a_reload_and_can_be_tried_again(page):
    send(page, "flaky Whole")
    until(page, ".ending", "MODEL_DOWN")
    page.reload()
    until(page, ".ending", "MODEL_DOWN")
    page.click(".ending button")
    until(page, ".text", "Whole")
    send(page, "empty")
    until(page, ".ending", "could not finish")
    page.reload()
    until(page, ".ending", "could not finish")
    assert page.each(".text") == ["Whole"]


def test_markdown_is_drawn_and_nothing_in_it_runs_or_loads(page):
    text = (
        "# Title\n**bold** `<i>` a_b_c [ok](https://example.test/a) "
        "[no](javascript:alert(1))\n\n"
        "<img src=x onerror=alert(1)> ![pic](https://example.test/p.png)\n\n"
        "1. one\n   - inner\n2. two\n\n```html\n<script>alert(1)</script>\n```\n"
        "| a | b |\n|---|---|\n| 1 | 2 |"
    )
    send(page, f"say {text}")
    until(page, "td", "2")
    assert page.each(".text :is(h2, strong, em, code, ol ul li, th)") == [
        *["Title", "bold", "<i>", "inner", "<script>alert(1)</script>", "a", "b"]
    ]
    assert page.each(".text a", "element.href") == ["https://example.test/a", "https://example.test/p.png"]
    assert page.each("#log :is(img, script, i)") == []


def test_at_phone_width_nothing_is_wider_than_the_screen_and_a_picture_can_be_attached(page, url, tmp_path):
    page.open(f"{url}/#{page.chat}", width=375, height=667)
    (tmp_path / "dot.png").write_bytes(base64.b64decode(PIXEL))
    page.type("#files", str(tmp_path / "dot.png"))
    until(page, "#attached", "dot.png")
    send(page, "w" * 300)
    until(page, ".text", PIXEL)
    page.reload()
    page.until("document.querySelector('.user img')?.naturalWidth === 1")
    assert page.evaluate(
        "[document.documentElement.scrollWidth, scroller.scrollWidth - scroller.clientWidth]"
    ) == [375, 0]
    page.click("#menu")
    page.until("document.querySelector('nav a')?.checkVisibility()")


def test_when_the_server_dies_no_tool_reads_running_and_another_has_the_chat(browser, url, folder):
    with shop_server("hypercorn", folder, lease=3) as server:
        browser.open(f"{server.url}/#killed")
        send(browser, "call look_up wait")
        until(browser, ".status.success", "done")
        until(browser, ".status", "running")
    until(browser, ".status", "outcome unknown")
    browser.open(f"{url}/#killed")
    until(browser, ".ending", "cut off")
    assert browser.each(".status") == ["done", "outcome unknown"]
