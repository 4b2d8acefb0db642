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
const RULER = document.createElement("canvas").getContext("2d"); // measures notes before they are placed
RULER.font = `12px ${getComputedStyle(document.body).fontFamily}`;
const WHOLE = [0, Math.max(run.duration, 1e-4) * 1.02];
// `cursor` is the row that the arrow keys go on from, which stays when the details are closed.
const view = { range: WHOLE, status: null, text: "", sorted: false, selected: null, cursor: null, shown: [] };

// Words

const words = (status) => status.replace("_", " ");
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const errorName = (error) => (error.code ? `${error.type} ${error.code}` : error.type);
const endOf = (row) => row.end ?? run.duration;
const length = (row) => (row.start === undefined ? -1 : endOf(row) - row.start);
const took = (row) => (row.start === undefined ? "" : duration(length(row)));
const tokens = (row) => row.tokens?.toLocaleString("en") ?? "";
const ancestors = (row) => (row.parent ? [row.parent, ...ancestors(row.parent)] : []);
const plansAround = (row) => ancestors(row).filter((each) => !each.run).map((plan) => plan.name).reverse().join(" › ");

function duration(seconds) {
  if (seconds >= 120) return `${(seconds / 60).toFixed(1)} min`;
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return `${(seconds * 1000).toFixed(seconds >= 0.01 ? 0 : seconds >= 0.001 ? 1 : 2)} ms`;
}

function statusText(row) {
  const status = row.status ?? (row.run ? undefined : row.ending); // a graph's steps speak for it
  return status ? `${SIGNS[status] ?? SIGNS.cancelled} ${words(status)}` : "";
}

function subtitle(row) {
  if (row.status) return row.node === row.name ? "" : row.node;
  return [row.round && `run ${row.round}`, count(row.size ?? row.steps, "step")].filter(Boolean).join(" · ");
}

function note(row) {
  const parts = [];
  if (row.error) parts.push(errorName(row.error));
  if (row.status === "drained") parts.push(`+${duration(row.end - row.stop)}`);
  if (row.attempts > 1) parts.push(`${row.attempts} attempts`);
  if (row.unknownAttempts) parts.push(`${row.unknownAttempts} unknown`);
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
    link.dataset.status = row.status ?? "";
    link.onclick = () => follow(row);
    return n ? [", ", link] : [link];
  });
  return targets.length > 3 ? [...parts, ` and ${(targets.length - 3).toLocaleString("en")} more`] : parts;
}

function drawHeader() {
  const totals = [count(steps.length, "step"), duration(run.duration)];
  if (run.tokens) totals.push(count(run.tokens, "token"));
  $("totals").textContent = totals.join(" · ");
  if (run.began) $("totals").append(make("time", "", ` · ${new Date(run.began * 1000).toLocaleString()}`));
  document.body.dataset.reason = run.reason ?? "";
  document.body.classList.toggle("no-tokens", !run.tokens);

  $("verdict").append(make("strong", "", run.verdict + (run.stop === null ? "" : ` at ${duration(run.stop)}`)));
  const say = (what, ...parts) => parts.length && $("verdict").append(make("span", "", `${what}: `, ...parts));
  if (run.error) say("Error", errorName(run.error) + (run.error.message ? `: ${run.error.message.slice(0, 200)}` : ""));
  say("Failed", ...links(failures.last));
  say("Failed earlier", ...links(failures.earlier));
  say("An earlier attempt may have run", ...links(steps.filter((step) => step.unknownAttempts)));
  const endings = { unknown: "May have run", drained: "Drained", cancelled: "Cancelled" };
  for (const status of Object.keys(SIGNS)) {
    const found = steps.filter((step) => step.status === status).sort((a, b) => endOf(a) - endOf(b));
    if (!found.length) continue;
    if (endings[status]) say(endings[status], ...links(found));
    const chip = make("button", "", `${SIGNS[status]} ${found.length.toLocaleString("en")} ${words(status)}`);
    chip.dataset.status = status;
    if (status === "drained") chip.title = "Running at the stop, and allowed to finish";
    chip.onclick = () => filter(view.status === status ? null : status, view.text);
    $("statuses").append(chip);
  }
  // A step that only waits for the calls inside it is not where the time went.
  const slowest = byLength.find((step) => !step.steps && step.start !== undefined);
  if (slowest) $("slowest").append("Slowest: ", ...links([slowest]), ` ${took(slowest)}`);
}

// The failures that the run ended with, and those that it went on from. Each list has the most telling first.
function sortFailures() {
  const cause = rows[run.failedStep];
  const failed = steps.filter((step) => step.status === "failed").sort((a, b) => endOf(a) - endOf(b));
  if (!cause) return { last: run.reason ? failed.reverse() : failed, earlier: [] };
  const others = failed.filter((step) => step !== cause);
  return {
    last: [cause, ...others.filter((step) => endOf(step) >= run.stop)],
    earlier: others.filter((step) => endOf(step) < run.stop).reverse(),
  };
}

function drawTrack(row, x, width) {
  const track = make("span", "track");
  const clamp = (moment) => Math.max(-10, Math.min(width + 10, x(moment)));
  const from = clamp(row.start ?? row.end ?? row.graphStop ?? run.stop ?? 0);
  const to = row.start === undefined ? from : clamp(endOf(row));
  if (row.start !== undefined) {
    track.append(placed(make("i", "bar"), { left: from, width: to - from }));
    const stop = Math.max(from, clamp(row.stop ?? Infinity));
    if (row.status && to - stop > 3) track.append(placed(make("i", "bar tail"), { left: stop, width: to - stop }));
  }
  if (row.graphStop < (run.stop ?? Infinity)) {
    track.append(placed(make("i", "mark"), { left: clamp(row.graphStop) })); // this graph stopped by itself
  }
  const text = note(row);
  if (text) {
    const room = RULER.measureText(text).width + 16;
    const label = make("span", "note", text);
    if (width - to >= room) placed(label, { left: Math.max(to, 0) });
    else if (from >= room) placed(label, { right: Math.max(width - from, 0) + 5 }).classList.add("before");
    else if (Math.min(to, width) - Math.max(from, 0) >= room) placed(label, { left: Math.max(from, 0) + 3 }).classList.add("inside");
    else placed(label, { left: 0, maxWidth: width }).classList.add("before"); // over the bar, rather than cut
    track.append(label);
  }
  return track;
}

function drawRow(row, x, width) {
  const detail = (view.sorted && plansAround(row)) || subtitle(row);
  const name = make("span", "name", make("bdi", "", row.name), make("small", "", detail));
  if (!view.sorted) name.prepend(make("i", row.steps ? (row.folded ? "fold folded" : "fold") : "leaf"));
  name.title = row.name;
  const element = make(
    "div",
    row.status ? "row" : "row heading",
    placed(name, { paddingLeft: view.sorted ? 0 : Math.min(row.depth, 8) * (innerWidth < 520 ? 7 : 14) }),
    make("span", "status", statusText(row)),
    make("span", "worker", row.worker ?? ""),
    make("span", "number", took(row)),
    make("span", "number tokens", tokens(row)),
    drawTrack(row, x, width),
  );
  if (row.status) element.dataset.status = row.status;
  else if (row.ending) element.dataset.ending = row.ending;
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
  if (view.sorted || !last || last.place < 0 || row.start === undefined) return [];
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
  const counts = Object.entries(usage ?? {})
    .filter(([key]) => key.endsWith("Tokens"))
    .map(([key, n]) => `${n} ${key.replace(/(Input)?Tokens/, "")}`);
  const facts = {
    Status: row.status ? words(row.status) : row.ending === "error" ? "stopped by an error" : row.ending,
    Error: error && errorName(error),
    "Raised at": error?.raised_at,
    In: plansAround(row),
    Id: row.id,
    Node: row.node,
    Needs: row.needs?.length && links(row.needs.map((n) => rows[n])),
    Started: row.start !== undefined && duration(row.start),
    Took: took(row),
    "Told to stop": row.stop !== undefined && duration(row.stop),
    "Ran on for": /drained|cancelled/.test(row.status) && row.stop < row.end && duration(row.end - row.stop),
    Attempts: row.attempts,
    "May still run": row.unknownAttempts && count(row.unknownAttempts, "earlier attempt"),
    Worker: address && `${address.workerId} (${address.workerType})`,
    Host: address?.hostId,
    Process: address?.processId,
    Tokens: usage ? counts.join(", ") + (usage.estimated ? " (estimated)" : "") : tokens(row),
    Cost: usage?.cost && `$${+usage.cost.toPrecision(3)}`,
    Graph: row.graph,
    "Graph run": row.run,
  };
  const list = Object.entries(facts).flatMap(([term, value]) =>
    value ? [make("dt", "", term), make("dd", "", ...[value].flat())] : [],
  );
  const texts = Object.entries({ Message: error?.message, Input: row.input, Output: row.output }).flatMap(
    ([term, text]) => (text ? [make("h3", "", term), make("pre", "", text)] : []),
  );
  if (row.status && !run.payloads) {
    const how = "To see them, pass payloads=True to render_timeline, or to dump_record and then use ditto-trio report --payloads.";
    texts.push(make("p", "", "Inputs, outputs and error messages were left out."), make("small", "", how));
  }
  const close = make("button", "", "Close");
  close.onclick = () => follow(null);
  $("details").replaceChildren(close, make("h2", "", row.name), make("dl", "", ...list), ...texts);
}

// Actions

function matches(row) {
  const wanted = view.text.trim().toLowerCase();
  if (view.status && row.status !== view.status) return false;
  return row.text.includes(wanted) || ancestors(row).some((each) => !each.status && each.title.includes(wanted));
}

// The rows that match, under all that they are inside, less what is folded away.
function outline() {
  const wanted = new Set(rows.filter(matches).flatMap((row) => [row, ...ancestors(row)]));
  return rows.filter((row) => wanted.has(row) && !ancestors(row).some((each) => each.folded));
}

function arrange() {
  view.shown = view.sorted ? byLength.filter(matches) : outline();
  for (const row of rows) row.place = -1;
  view.shown.forEach((row, place) => (row.place = place));
  $("fold").textContent = rows.some((row) => row.folded) ? "Unfold all" : "Fold all";
  placed($("sheet"), { height: view.shown.length * ROW });
  $("empty").hidden = view.shown.length > 0;
  draw();
}

function fold(targets, folded) {
  for (const row of targets) row.folded = folded;
  arrange();
}

function filter(status, text) {
  Object.assign(view, { status, text });
  $("search").value = text;
  for (const chip of $("statuses").children) chip.ariaPressed = chip.dataset.status === status;
  fold(status || text ? rows : [], false); // or a match could be hidden in a fold
}

function reveal(row) {
  view.cursor = row;
  if (row.place < 0) {
    if (!matches(row)) filter(null, "");
    fold(ancestors(row), false);
  }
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

// A link or a button in the details goes when they are redrawn, and would take the focus with it.
function follow(row) {
  select(row);
  $("scroller").focus();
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
    const row = view.shown[Math.floor((down.clientY - sheet.top) / ROW)] ?? null;
    if (down.target.matches(".fold")) fold([row], !row.folded);
    else if (right - left < 5) select(row);
    else if (to - from > 1e-5) zoom([left, right].map((at) => from + (at / axis.width) * (to - from)));
  };
};
$("scroller").onkeydown = (event) => {
  if (!event.key.startsWith("Arrow") || event.altKey || !view.shown.length) return;
  event.preventDefault();
  const row = view.cursor?.place >= 0 ? view.cursor : view.shown[Math.floor($("scroller").scrollTop / ROW)];
  if (row !== view.selected) select(row);
  else if (event.key === "ArrowDown") select(view.shown[row.place + 1] ?? row);
  else if (event.key === "ArrowUp") select(view.shown[row.place - 1] ?? row);
  else if (view.sorted) return;
  else if (event.key === "ArrowRight") fold([row], false);
  else if (row.steps && !row.folded) fold([row], true);
  else select(row.parent ?? row);
};
onkeydown = (event) => void (event.key === "Escape" && view.selected && follow(null));
$("sort").onclick = () => {
  $("sort").ariaPressed = $("fold").disabled = view.sorted = !view.sorted;
  document.body.classList.toggle("sorted", view.sorted);
  $("scroller").scrollTop = 0;
  arrange();
};
$("fold").onclick = () => {
  // A heading around the whole run stays open, or nothing would be left to see.
  const inner = rows.filter((row) => row.steps && row.steps < steps.length);
  if (rows.some((row) => row.folded)) fold(rows, false);
  else fold(inner.length ? inner : rows.filter((row) => row.steps), true);
};
$("search").oninput = () => filter(view.status, $("search").value);
$("reset").onclick = () => zoom(WHOLE);
$("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
};
$("scroller").onscroll = onresize = draw;

// Setting up

const path = [];
const namesakes = new Map(); // headings of one name under one parent, which are numbered
rows.forEach((row, number) => {
  Object.assign(row, { number, parent: path[row.depth - 1], steps: 0 });
  path[row.depth] = row;
  if (row.status) {
    for (const each of ancestors(row)) each.steps++;
  } else {
    const key = `${row.parent?.number} ${row.name}`;
    if (!namesakes.has(key)) namesakes.set(key, []);
    namesakes.get(key).push(row);
  }
  for (const need of (row.needs ?? []).map((n) => rows[n])) {
    if (need.start !== undefined && need.end >= (row.waitedFor?.end ?? 0)) row.waitedFor = need;
  }
});
for (const alike of namesakes.values()) if (alike.length > 1) alike.forEach((row, n) => (row.round = n + 1));
for (const row of rows) {
  row.title = `${row.name} ${subtitle(row)}`.toLowerCase();
  const labels = [row.title, row.id, row.graph, statusText(row), row.worker, took(row), tokens(row), note(row)];
  row.text = labels.join("\n").toLowerCase();
}
const byLength = steps.toSorted((a, b) => length(b) - length(a));
const failures = sortFailures();
drawHeader();
filter(null, "");
if (failures.last.length) reveal(failures.last[0]);
$("scroller").focus();
