// Draws the rows that _timeline.py describes. Only those in view exist, so a long run scrolls like a short one.
// Everything from the record reaches the page as a text node, never as markup.
"use strict";

const $ = (id) => document.getElementById(id);
const run = JSON.parse($("data").textContent);
const rows = run.rows;
const steps = rows.filter((row) => row.status);

const ROW = parseFloat(getComputedStyle(document.documentElement).getPropertyValue("--row"));
const SIGNS = {
  failed: "✕", unknown: "?", drained: "→", cancelled: "■", paused: "‖", running: "…",
  succeeded: "✓", skipped: "–", not_started: "○",
};
const WHOLE = [0, Math.max(run.duration, 1e-4) * 1.02];
const view = { range: WHOLE, status: null, text: "", selected: null, shown: [] };

// Words

const words = (status) => status.replace("_", " ");
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const errorName = (error) => (error.code ? `${error.type} ${error.code}` : error.type);
const endOf = (row) => row.end ?? run.duration;
const took = (row) => (row.start === undefined ? "" : duration(endOf(row) - row.start));

function duration(seconds) {
  if (seconds >= 120) return `${(seconds / 60).toFixed(1)} min`;
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return `${(seconds * 1000).toFixed(seconds >= 0.01 ? 0 : seconds >= 0.001 ? 1 : 2)} ms`;
}

function note(row) {
  if (!row.status) return "";
  const parts = [];
  if (row.error) parts.push(errorName(row.error));
  if (row.status === "drained") parts.push(`+${duration(row.end - row.stop)}`);
  if (row.attempts > 1) parts.push(`${row.attempts} attempts`);
  if (row.status === "succeeded" && row.start === undefined) parts.push("from a checkpoint");
  if (row.status === "not_started") {
    const unmet = row.needs.map((n) => rows[n]).find((need) => !/succeeded|drained|skipped/.test(need.status));
    if (unmet) parts.push(`needed ${unmet.name}`);
  }
  return parts.join(" · ");
}

// Elements

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function placed(element, box) {
  for (const [side, pixels] of Object.entries(box)) element.style[side] = `${pixels}px`;
  return element;
}

function links(targets) {
  const parts = targets.slice(0, 3).flatMap((row, n) => {
    const link = make("button", "link", row.name);
    link.dataset.status = row.status;
    link.onclick = () => select(row);
    return n ? [", ", link] : [link];
  });
  return targets.length > 3 ? [...parts, ` and ${(targets.length - 3).toLocaleString("en")} more`] : parts;
}

function drawHeader() {
  const totals = [count(steps.length, "step"), duration(run.duration)];
  if (run.tokens) totals.push(count(run.tokens, "token"));
  if (run.began) totals.push(new Date(run.began * 1000).toLocaleString());
  $("totals").textContent = totals.join(" · ");
  document.body.dataset.reason = run.reason ?? "";
  document.body.classList.toggle("no-tokens", !run.tokens);

  $("verdict").append(make("strong", "", run.verdict + (run.stop === null ? "" : ` at ${duration(run.stop)}`)));
  const endings = { failed: "Failed", unknown: "May have run", drained: "Drained", cancelled: "Cancelled" };
  for (const status of Object.keys(SIGNS)) {
    const found = steps.filter((step) => step.status === status).sort((a, b) => endOf(a) - endOf(b));
    if (!found.length) continue;
    if (endings[status]) $("verdict").append(make("span", "", `${endings[status]}: `, ...links(found)));
    const chip = make("button", "", `${SIGNS[status]} ${found.length.toLocaleString("en")} ${words(status)}`);
    chip.dataset.status = status;
    if (status === "drained") chip.title = "Running at the stop, and allowed to finish";
    chip.onclick = () => filter(view.status === status ? null : status, view.text);
    $("statuses").append(chip);
  }
}

function drawTrack(row, x, width) {
  const track = make("span", "track");
  const clamp = (moment) => Math.max(-10, Math.min(width + 10, x(moment)));
  const from = clamp(row.start ?? row.end ?? row.stop ?? 0);
  const to = row.start === undefined ? from : clamp(endOf(row));
  if (row.start !== undefined) {
    track.append(placed(make("i", "bar"), { left: from, width: to - from }));
    const stop = Math.max(from, clamp(row.stop ?? Infinity));
    if (row.status && to - stop > 3) track.append(placed(make("i", "bar tail"), { left: stop, width: to - stop }));
  }
  if (row.stop !== undefined && row.stop !== run.stop && !(row.stop >= run.stop)) {
    track.append(placed(make("i", "mark"), { left: clamp(row.stop) })); // this graph stopped by itself
  }
  const text = note(row);
  if (text) {
    const room = text.length * 7 + 16;
    const label = make("span", "note", text);
    if (width - to >= room) placed(label, { left: Math.max(to, 0) });
    else if (from >= room || from > to - from) placed(label, { right: Math.max(width - from, 0) + 5 }).classList.add("before");
    else placed(label, { left: Math.max(from, 0) + 3, maxWidth: to - from - 6 }).classList.add("inside");
    track.append(label);
  }
  return track;
}

function drawRow(row, x, width) {
  const detail = row.status
    ? row.node !== row.name && row.node
    : [row.round && `run ${row.round}`, count(row.size, "step")].filter(Boolean).join(" · ");
  const name = make("span", "name", make("bdi", "", row.name), make("small", "", detail || ""));
  name.title = row.name;
  const element = make(
    "div",
    row.status ? "row" : "row heading",
    placed(name, { paddingLeft: Math.min(row.depth, 8) * 14 }),
    make("span", "status", row.status ? `${SIGNS[row.status]} ${words(row.status)}` : ""),
    make("span", "worker", row.worker ?? ""),
    make("span", "number", took(row)),
    make("span", "number tokens", row.tokens?.toLocaleString("en") ?? ""),
    drawTrack(row, x, width),
  );
  if (row.status) element.dataset.status = row.status;
  element.classList.toggle("selected", row === view.selected);
  return element;
}

function drawScale(x, width) {
  const [from, to] = view.range;
  const rough = ((to - from) * 90) / Math.max(width, 90);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].map((n) => n * power).find((n) => n >= rough);
  const [scale, unit] = to < 2 ? [1000, "ms"] : [1, "s"];
  const labels = [];
  const guides = [];
  for (let n = Math.ceil(from / gap); n * gap <= to; n++) {
    const left = x(n * gap);
    if (left < width - 45) labels.push(placed(make("span", "", `${+(n * gap * scale).toFixed(6)} ${unit}`), { left }));
    guides.push(placed(make("i", "tick"), { left }));
  }
  if (run.stop !== null && run.stop <= to) {
    const left = x(run.stop);
    guides.push(placed(make("i", "after"), { left: Math.max(left, 0) }), placed(make("i", "stop"), { left }));
    const flag = make("b", "", `${run.reason} at ${duration(run.stop)}`);
    labels.push(placed(make("span", left > width - 150 ? "flag late" : "flag", flag), { left }));
  }
  $("axis").replaceChildren(...labels);
  return guides;
}

// A line from each step to the dependency that it waited for longest, so that a branch can be followed.
function edgeTo(row, x) {
  const last = row.waitedFor;
  if (!last || last.place < 0 || row.start === undefined) return [];
  const [left, top] = [x(last.end), (last.place + 0.5) * ROW];
  return placed(make("i", "edge"), { left, top, width: x(row.start) - left + 4, height: (row.place - last.place) * ROW });
}

function draw() {
  const width = $("axis").clientWidth;
  const [from, to] = view.range;
  const x = (moment) => ((moment - from) / (to - from)) * width;
  const first = Math.max(0, Math.floor($("scroller").scrollTop / ROW) - 10);
  const visible = view.shown.slice(first, first + Math.ceil($("scroller").clientHeight / ROW) + 20);
  placed($("guides"), { left: $("axis").offsetLeft, width });
  $("guides").replaceChildren(...drawScale(x, width), ...visible.flatMap((row) => edgeTo(row, x)));
  placed($("rows"), { top: first * ROW }).replaceChildren(...visible.map((row) => drawRow(row, x, width)));
}

function drawDetails(row) {
  const { address, usage, error } = row;
  const facts = {
    Status: row.status ? words(row.status) : row.verdict,
    Error: error && errorName(error),
    "Raised at": error?.raised_at,
    Node: row.node,
    Needs: row.needs?.length && links(row.needs.map((n) => rows[n])),
    Started: row.start !== undefined && duration(row.start),
    Took: took(row),
    "Told to stop": row.stop !== undefined && duration(row.stop),
    "Ran on for": /drained|cancelled/.test(row.status) && row.stop < row.end && duration(row.end - row.stop),
    Attempts: row.attempts,
    Worker: address && `${address.workerId} (${address.workerType})`,
    Host: address?.hostId,
    Process: address?.processId,
    Tokens: usage && Object.entries(usage).map(([key, n]) => `${n} ${key.replace(/(Input)?Tokens/, "")}`).join(", "),
    Graph: row.graph,
    "Graph run": row.run,
  };
  const list = Object.entries(facts).flatMap(([term, value]) =>
    value ? [make("dt", "", term), make("dd", "", ...[value].flat())] : [],
  );
  const texts = Object.entries({ Message: error?.message, Input: row.input, Output: row.output }).flatMap(
    ([term, text]) => (text ? [make("h3", "", term), make("pre", "", text)] : []),
  );
  if (row.status && !run.payloads) texts.push(make("p", "", "Inputs, outputs and error messages were left out."));
  const close = make("button", "", "Close");
  close.onclick = () => select(null);
  $("details").replaceChildren(close, make("h2", "", row.name), make("dl", "", ...list), ...texts);
}

// Actions

function filter(status, text) {
  Object.assign(view, { status, text });
  $("search").value = text;
  const wanted = text.trim().toLowerCase();
  // From the end, so that a row knows whether something under it is shown.
  const shown = [];
  let depth = 0;
  for (const row of rows.toReversed()) {
    row.place = -1;
    const matches = (!status || row.status === status) && row.text.includes(wanted);
    if (matches || row.depth < depth) {
      shown.push(row);
      depth = row.depth;
    }
  }
  view.shown = shown.reverse();
  shown.forEach((row, place) => (row.place = place));
  for (const chip of $("statuses").children) chip.ariaPressed = chip.dataset.status === status;
  placed($("sheet"), { height: shown.length * ROW });
  $("empty").hidden = shown.length > 0;
  draw();
}

function reveal(row) {
  if (row.place < 0) filter(null, "");
  const scroller = $("scroller");
  const [top, room] = [row.place * ROW, scroller.clientHeight - $("columns").offsetHeight - ROW];
  const nearest = Math.min(top, Math.max(top - room, scroller.scrollTop));
  scroller.scrollTop = Math.abs(nearest - scroller.scrollTop) > ROW ? top - room / 2 : nearest;
  draw();
}

function select(row) {
  view.selected = row;
  $("details").hidden = !row;
  if (!row) return draw();
  drawDetails(row);
  reveal(row);
}

function zoom(range) {
  view.range = range;
  $("reset").disabled = range === WHOLE;
  $("reset").textContent = range === WHOLE ? "Drag to zoom" : "Zoom out";
  draw();
}

$("sheet").onpointerdown = (down) => {
  if (down.button) return;
  const [axis, sheet] = [$("axis").getBoundingClientRect(), $("sheet").getBoundingClientRect()];
  const within = (event) => Math.max(0, Math.min(axis.width, event.clientX - axis.left));
  const ends = (event) => [within(down), within(event)].sort((a, b) => a - b);
  onpointermove = (move) => {
    const [left, right] = ends(move);
    placed($("brush"), { left: axis.left - sheet.left + left, width: right - left }).hidden = false;
  };
  onpointerup = onpointercancel = (up) => {
    onpointermove = onpointerup = onpointercancel = null;
    $("brush").hidden = true;
    if (up.type === "pointercancel") return;
    const [[left, right], [from, to]] = [ends(up), view.range];
    if (right - left < 5) select(view.shown[Math.floor((down.clientY - sheet.top) / ROW)] ?? null);
    else if (to - from > 1e-5) zoom([left, right].map((at) => from + (at / axis.width) * (to - from)));
  };
};
$("scroller").onkeydown = (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!move) return;
  event.preventDefault();
  select(view.shown[view.selected ? view.selected.place + move : 0] ?? view.selected);
};
onkeydown = (event) => void (event.key === "Escape" && select(null));
$("search").oninput = () => filter(view.status, $("search").value);
$("reset").onclick = () => zoom(WHOLE);
$("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
};
$("scroller").onscroll = onresize = draw;

for (const row of rows) {
  row.text = [row.name, row.node, row.graph, row.worker, row.error && errorName(row.error)].join("\n").toLowerCase();
  for (const need of (row.needs ?? []).map((n) => rows[n])) {
    if (need.start !== undefined && need.end >= (row.waitedFor?.end ?? 0)) row.waitedFor = need;
  }
}
drawHeader();
filter(null, "");
const failures = steps.filter((step) => step.status === "failed").sort((a, b) => endOf(a) - endOf(b));
if (failures.length) reveal(failures[0]);
