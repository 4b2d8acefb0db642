"""The timeline, as Chromium shows it."""

import re

import anyio
import pytest

from ditto_trio import Graph, RunRecord, Runtime, define_worker
from ditto_trio.report import render_timeline
from tests.support.browser import open_browser
from tests.support.lab import DO, gives, graph_of, raises, step
from tests.support.records import SECRETS, agents, record_of, record_of_agents, record_with_secrets, trip

BOX = "element.getBoundingClientRect().toJSON()"
ESCAPE, ARROW_LEFT, ARROW_RIGHT, ARROW_DOWN = "\ue00c", "\ue012", "\ue014", "\ue015"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(record, *, title="Run", payloads=False, **view):
        page = tmp_path / "run.html"
        page.write_text(render_timeline(record, title=title, payloads=payloads), encoding="utf-8")
        browser.open(page, **view)

    yield show
    assert browser.complaints() == []


def names(browser):
    return browser.each("#rows .name bdi")


def details(browser):
    return dict(zip(browser.each("#details dt"), browser.each("#details dd"), strict=True))


def test_header_says_why_it_stopped_what_failed_and_what_drained(browser, show):
    show(trip(), title="Plan a trip")
    assert browser.each("h1") == ["Plan a trip"]
    assert browser.each("#verdict > *") == [
        "Stopped by an error at 566 ms",
        "Failed: reserve hotel",
        "Drained: write guide, reserve flight",
        "Cancelled: compare tours",
    ]
    assert browser.each("#axis .flag") == ["error at 566 ms"]
    assert browser.each("#totals")[0].startswith("10 steps · 968 ms · 1,485 tokens")


def test_rows_are_grouped_by_graph_run_with_worker_retries_tokens_and_errors(browser, show):
    show(trip())
    cells = browser.each("#rows .row", "[...element.children].slice(1).map((cell) => cell.textContent)")
    rows = dict(zip(names(browser), cells, strict=True))
    assert list(rows)[:6] == ["research", "read request", "weather", "visa rules", "book", "find flights"]
    assert browser.each("#rows .heading bdi") == ["research", "book"]
    assert rows["weather"] == ["✓ succeeded", "travel", "121 ms", "", "2 attempts"]
    assert rows["reserve hotel"] == ["✕ failed", "travel", "171 ms", "", "SoldOut"]
    assert rows["write guide"] == ["→ drained", "model", "452 ms", "1,273", "+120 ms"]
    assert rows["confirm"] == ["○ not started", "", "", "", "needed reserve hotel"]


def test_bars_are_to_scale_and_only_those_that_outlasted_the_stop_cross_its_line(browser, show):
    show(record := trip())
    steps = [step for graph in record.graphs for step in graph.steps.values() if step.started_at]
    bars = dict(zip(steps, browser.each("#rows [data-status] .bar:not(.tail)", BOX), strict=True))
    first, last = steps[0], steps[-1]
    scale = (bars[last]["right"] - bars[first]["left"]) / (last.ended_at - first.started_at)
    for each, bar in bars.items():
        expected = [(at - first.started_at) * scale for at in (each.started_at, each.ended_at)]
        assert [bar[side] - bars[first]["left"] for side in ("left", "right")] == pytest.approx(
            expected, abs=1
        )
    (line,) = browser.each("#guides .stop", BOX)
    assert line["left"] <= bars[record.steps["reserve hotel"]]["right"] <= line["right"]
    crossing = [each.id for each, bar in bars.items() if bar["right"] > line["right"]]
    assert crossing == ["reserve flight", "write guide", "compare tours"]


def luminance(colour):
    channels = [int(each) / 255 for each in re.findall(r"\d+", colour)]
    red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_page_follows_the_colour_scheme_stays_legible_and_can_be_switched(scheme, browser, show):
    def background():
        return luminance(*browser.each("body", "getComputedStyle(element).backgroundColor"))

    show(trip(), scheme=scheme)
    page = background()
    assert (page > 0.5) == (scheme == "light")
    pairs = browser.each(
        "h1, #rows span", "['color', 'backgroundColor'].map((p) => getComputedStyle(element)[p])"
    )
    for colour, behind in pairs:
        ground = page if behind == "rgba(0, 0, 0, 0)" else luminance(behind)
        darker, lighter = sorted([ground + 0.05, luminance(colour) + 0.05])
        assert lighter / darker >= 4.5, colour  # WCAG's level AA
    bars = browser.each("#rows [data-status] .bar:not(.tail)", "getComputedStyle(element).backgroundColor")
    assert len(set(bars)) == 4
    browser.click("#theme")
    assert (background() > 0.5) == (scheme == "dark")


def test_steps_can_be_filtered_and_opened_by_mouse_and_keyboard(browser, show):
    show(trip())
    browser.click('#statuses [data-status="drained"]')
    assert names(browser) == ["book", "reserve flight", "write guide"]
    browser.type("#search", "INFER")
    assert names(browser) == ["book", "write guide"]
    browser.click("#rows [data-status]")
    assert details(browser)["Tokens"] == "402 input, 871 output"

    browser.click('#verdict [data-status="failed"]')
    assert len(names(browser)) == 12
    assert details(browser)["Raised at"] == "timeline.py:37 in reserve"
    browser.type("#scroller", ARROW_DOWN)
    assert browser.each("#details h2") == ["write guide"]
    browser.type("#scroller", ESCAPE)
    assert browser.each("#details", "element.hidden") == [True]


def test_dragging_zooms_in_and_the_button_zooms_out(browser, show):
    show(trip())
    whole = browser.each("#rows .bar", BOX)
    (failed,), (axis,) = browser.each('[data-status="failed"] .bar', BOX)[:1], browser.each("#axis", BOX)
    browser.drag((failed["left"], failed["top"]), (failed["right"], failed["top"]))
    assert browser.each('[data-status="failed"] .bar', BOX)[0]["width"] == pytest.approx(
        axis["width"], rel=0.05
    )
    browser.click("#reset")
    assert browser.each("#rows .bar", BOX) == whole


def test_five_thousand_steps_open_at_the_failure_and_only_those_in_view_are_drawn(browser, show):
    steps = {f"s{n}": step(gives(n), *[f"s{n - 1}"][:n]) for n in range(5000)}
    steps["s4000"] = step(raises(KeyError()), "s3999")
    show(anyio.run(record_of, graph_of(**steps)))
    assert browser.each("#statuses button") == ["✕ 1 failed", "✓ 4,000 succeeded", "○ 999 not started"]
    (failed,) = browser.each('#rows [data-status="failed"]', BOX)
    assert 150 < failed["top"] < failed["bottom"] < 600
    assert len(browser.each("*", "0")) < 1000

    browser.each("#scroller", "element.scrollTop = element.scrollHeight")
    assert names(browser)[-1] == "s4999"
    browser.type("#search", "s123")
    assert names(browser) == ["g", "s123", *(f"s123{n}" for n in range(10))]


def test_nested_graph_is_under_its_step_and_a_repeated_one_is_numbered(browser, show):
    async def outer(ctx):
        for _ in range(2):
            await ctx.run(graph_of("inner", leaf=gives(1)), None)

    show(anyio.run(record_of, graph_of(top=outer)))
    assert browser.each("#rows .name", "[element.textContent, parseInt(element.style.paddingLeft)]") == [
        ["g1 step", 0],
        [f"top{DO}", 14],
        ["innerrun 1 · 1 step", 28],
        [f"leaf{DO}", 42],
        ["innerrun 2 · 1 step", 28],
        [f"leaf{DO}", 42],
    ]
    assert (browser.each("#verdict"), browser.each("#axis .flag")) == (["Ran to its end"], [])


def test_users_text_stays_text(browser, show):
    text = "</script></title><!--<script><img src=x onerror=alert(1)>&amp; $title ${data} \" ' 茶"

    async def fail(input, ctx):
        raise LookupError(input)

    async def run():
        async with Runtime(workers={text: define_worker("T", nodes={"T.FAIL": fail})}) as runtime:
            with pytest.raises(LookupError):
                await runtime.run(Graph(text).node(text, "T.FAIL", [], lambda *_: text), None, record=record)

    record = RunRecord()
    anyio.run(run)
    show(record, title=text, payloads=True)
    browser.click("#verdict button")
    assert (
        browser.each("title, h1, #verdict button, #rows bdi, #rows [data-status] .worker, h2") == [text] * 7
    )
    assert browser.each("#details pre") == [text, '"' + text.replace('"', '\\"') + '"']
    assert (browser.each("img"), len(browser.each("script"))) == ([], 2)


def test_payloads_are_in_the_page_only_when_asked_for(browser, show):
    record = anyio.run(record_with_secrets)
    assert [secret for secret in SECRETS if secret in render_timeline(record)] == []
    show(record)
    browser.click('#rows [data-status="succeeded"]')
    assert browser.each("#details pre, #details p") == ["Inputs, outputs and error messages were left out."]
    show(record, payloads=True)
    browser.click('#rows [data-status="succeeded"]')
    assert browser.each("#details pre, #details p") == ['"secret-input"', '{\n  "key": "secret-output"\n}']


def test_long_payload_is_cut():
    page = render_timeline(anyio.run(record_of, graph_of(a=gives("x" * 1_000_000))), payloads=True)
    assert "and 980,002 more characters" in page
    assert len(page) < 100_000


def test_page_loads_nothing_and_fits_a_phone(browser, show):
    show(trip(), width=390)
    assert browser.evaluate("performance.getEntriesByType('resource').length") == 0
    assert browser.each("html, #scroller", "element.scrollWidth - element.clientWidth") == [0, 0]
    assert browser.each("#axis", BOX)[0]["width"] > 80


def test_empty_record_says_so(browser, show):
    show(RunRecord())
    assert browser.each("#verdict, #empty:not([hidden])") == ["Nothing has run", "No steps to show."]


def test_header_names_the_error_that_ended_the_run_before_those_that_were_caught(browser, show):
    show(agents(), payloads=True)
    assert browser.each("#verdict span") == [
        "Error: IndexError: no such order",
        "Failed: refund",
        "Failed earlier: search",
    ]
    assert browser.each("#rows .heading", "[...element.children].map((cell) => cell.textContent)")[0][
        ::4
    ] == [
        "agent support6 steps",
        "70",
    ]


def test_slowest_step_of_a_long_run_is_one_click_away_and_steps_can_be_sorted(browser, show):
    record = anyio.run(record_of_agents, 200)
    record.graphs[301].steps["call_1"].started_at -= 2000
    record.graphs[20].steps["call_0"].started_at -= 1000
    show(record)
    browser.click("#slowest button")
    assert browser.each("#rows .selected bdi, #details h2") == ["stock", "stock"]
    assert details(browser)["Took"] == "33.3 min"
    browser.click("#sort")
    assert browser.each("#rows .name")[:2] == ["stockagent support", "modelagent support"]


def test_rounds_and_sub_agents_fold_and_a_link_or_the_filter_finds_what_is_folded(browser, show):
    show(agents())
    whole = names(browser)
    browser.click("#rows .row:nth-child(3) .fold")
    assert names(browser) == [name for name in whole if name not in ("look_up", "stock")]
    browser.click("#fold")
    assert names(browser) == whole
    browser.click("#fold")
    assert names(browser) == ["agent support", "model", "tools", "agent researcher", "refund"]

    browser.click("#verdict span:last-child button")
    assert browser.each("#rows .selected bdi") == ["search"]
    browser.type("#scroller", ARROW_LEFT * 2)
    assert "search" not in names(browser)
    browser.type("#scroller", ARROW_RIGHT)
    assert "search" in names(browser)
    browser.type("#search", "stock")
    assert names(browser) == ["agent support", "tools", "stock"]


@pytest.mark.parametrize("record", [trip, lambda: anyio.run(record_of_agents, 2)])
def test_filter_finds_every_label_on_the_screen(record, browser, show):
    show(record())
    missed = browser.evaluate("""(() => {
        const search = document.querySelector("#search");
        const cells = "#rows :is(bdi, small, .status, .worker, .number, .note)";
        const labels = () => [...document.querySelectorAll(cells)].map((cell) => cell.textContent);
        return labels().filter((label) => {
            search.value = label;
            search.dispatchEvent(new Event("input"));
            return !labels().includes(label);
        });
    })()""")
    assert missed == []


def test_step_that_had_finished_was_not_told_to_stop(browser, show):
    show(trip())
    browser.click('#rows [data-status="succeeded"]')
    assert "Told to stop" not in details(browser)
    assert "payloads=True" in browser.each("#details small")[0]
    browser.click('#rows [data-status="drained"]')
    assert details(browser)["Told to stop"] == "566 ms"


def test_arrow_keys_go_on_from_the_failure_and_from_a_link(browser, show):
    show(trip())
    browser.type(":focus", ARROW_DOWN)
    assert browser.each("#details h2") == ["reserve hotel"]
    browser.click("#details .link")
    browser.type(":focus", ARROW_DOWN)
    assert browser.each("#details h2") == ["reserve hotel"]
    browser.type(":focus", ESCAPE + ARROW_DOWN * 2)
    assert browser.each("#details h2") == ["write guide"]


def test_on_a_phone_no_note_is_cut_and_the_details_have_the_whole_width(browser, show):
    show(trip(), width=375, height=667)
    (axis,) = browser.each("#axis", BOX)
    notes = browser.each("#rows .note", f"[{BOX}, element.scrollWidth - element.clientWidth]")
    assert len(notes) == 5
    for box, hidden in notes:
        assert (axis["left"] <= box["left"], box["right"] <= axis["right"] + 1, hidden) == (True, True, 0)
    browser.click("#verdict button")
    assert min(box["width"] for box in browser.each("#details dd", BOX)) > 200
    (selected,), (panel,) = browser.each("#rows .selected", BOX), browser.each("#details", BOX)
    assert axis["bottom"] <= selected["top"] < selected["bottom"] <= panel["top"]
