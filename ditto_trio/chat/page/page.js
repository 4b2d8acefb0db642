// The page is a client of POST ai-sdk. While it has a stream open it shows that. At all other times it shows
// what the server has stored, and asks again every second, so a reload and a second tab need nothing special.

const $ = (id) => document.getElementById(id);
const limits = JSON.parse($("form").dataset.limits);
const newId = () => [...crypto.getRandomValues(new Uint8Array(12))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

let chat; // the conversation on the screen
let attachments = [];
let following = true; // whether the log keeps its end in view
let lastScrollTop = 0;
let drawPending = false;

function openChat() {
  if (!/^#[^/]+$/.test(location.hash)) history.replaceState(null, "", `#${newId()}`);
  const id = location.hash.slice(1);
  // A turn of the chat that was open before goes on, since its stream stays open.
  chat = { id: decodeURIComponent(id), path: `conversations/${id}`, messages: [], requests: new Set(), sent: 0 };
  following = true;
  $("menu").setAttribute("aria-expanded", "false");
  $("log").replaceChildren();
  notify("");
  draw();
  refresh(chat);
  listChats();
  $("text").focus();
}

function notify(text) {
  $("notice").textContent = text;
}

function isBusy() {
  return chat.requests.size > 0 || chat.messages.at(-1)?.metadata?.status === "running";
}

function draw() {
  $("stop").disabled = !isBusy();
  if (drawPending) return;
  drawPending = true;
  requestAnimationFrame(() => {
    drawPending = false;
    noteScroll(); // its event may not have come yet
    drawMessages($("log"), chat.messages);
    $("log").setAttribute("aria-busy", isBusy());
    if (following) $("scroller").scrollTop = $("scroller").scrollHeight;
    lastScrollTop = $("scroller").scrollTop;
  });
}

function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = $("scroller");
  if (scrollHeight - scrollTop - clientHeight < 4) following = true;
  else if (scrollTop < lastScrollTop) following = false;
  lastScrollTop = scrollTop;
}

const OFFLINE = "The server cannot be reached.";

async function refresh(shown) {
  if (shown.requests.size) return;
  const sent = shown.sent;
  try {
    const response = await fetch(shown.path, { headers: shown.version ? { "If-None-Match": shown.version } : {} });
    const stored = response.ok ? await response.json() : null;
    if ($("notice").textContent === OFFLINE) notify("");
    if (!response.ok && ![304, 404].includes(response.status)) notify(await response.text());
    if (!stored || shown.sent !== sent) return;
    shown.version = response.headers.get("ETag");
    shown.messages = stored.messages;
    // A dead server's lease takes some seconds to lapse, and until then its turn is stored as running.
    const last = shown.messages.at(-1);
    if (last?.id === shown.cutOff) markCutOff(last);
  } catch {
    notify(OFFLINE);
    if (shown.sent === sent && shown.messages.length) markCutOff(shown.messages.at(-1));
    shown.version = null;
  }
  draw();
}

async function listChats() {
  const response = await fetch("conversations").catch(() => null);
  if (!response?.ok) return;
  const rows = (await response.json()).conversations.map(({ id, title }) => ({ id, title, open: id === chat.id }));
  patch($("chats"), rows, ({ id, title, open }) =>
    element("a", { href: `#${encodeURIComponent(id)}`, "aria-current": open }, title || "Untitled"),
  );
}

function post(path, body, signal) {
  return fetch(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body), signal });
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const events = (rest + piece.value).split("\n\n");
    rest = events.pop();
    for (const event of events) if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
  }
}

// Ask for a turn, or for more of one, and stream it into `answer`. Says whether the server accepted.
async function stream(body, answer, onAccepted = () => {}) {
  const shown = chat;
  const request = new AbortController();
  shown.requests.add(request);
  Object.assign(shown, { sent: shown.sent + 1, version: null, cutOff: null });
  notify("");
  draw();
  let accepted = false;
  try {
    const response = await post("ai-sdk", { id: shown.id, ...body }, request.signal);
    if ((accepted = response.ok)) {
      onAccepted();
      listChats();
      for await (const chunk of chunksOf(response)) {
        answer.id = chunk.messageId ?? answer.id;
        applyChunk(answer, chunk);
        draw();
      }
    } else {
      notify(await response.text());
    }
  } catch {
    if (!request.signal.aborted) notify(OFFLINE);
  }
  if (accepted && answer.metadata.status === "running") {
    markCutOff(answer);
    shown.cutOff = answer.id;
  }
  shown.requests.delete(request);
  refresh(shown);
  draw();
  return accepted;
}

async function send() {
  const [shown, text, files] = [chat, $("text").value, attachments];
  if (!text.trim() && !files.length) return;
  const prompt = { id: newId(), role: "user", parts: [...files, ...(text.trim() ? [{ type: "text", text }] : [])] };
  // A server hangs up on a body that it refuses, and a browser that is still sending never sees the reason.
  if (new Blob([JSON.stringify(prompt)]).size > limits.bodyBytes) {
    return notify(`The message is too large. It may have ${limits.bodyBytes.toLocaleString("en")} bytes in all.`);
  }
  const answer = { id: `${prompt.id}-answer`, role: "assistant", parts: [], metadata: { status: "running" } };
  // The turn that this cuts in on ends with the server's word, but a paused one has no stream to bring it.
  const earlier = shown.messages.at(-1);
  const replaceEarlier = async () => {
    const stored = await fetch(shown.path).then((response) => response.json()).catch(() => null);
    Object.assign(earlier, stored?.messages.find((message) => message.id === earlier.id));
    draw();
  };
  shown.messages.push(prompt, answer);
  following = true;
  $("text").value = "";
  attach([]);
  if (await stream({ messages: [prompt] }, answer, earlier && replaceEarlier)) return;
  shown.messages = shown.messages.filter((message) => message !== prompt && message !== answer);
  if (shown === chat) {
    $("text").value = [text, $("text").value].filter(Boolean).join("\n");
    attach([...files, ...attachments]);
  }
  draw();
}

async function stop() {
  const shown = chat;
  if (!isBusy()) return;
  // Naming the message stops its turn even if this request overtakes the one that starts it.
  const messageId = shown.requests.size ? shown.messages.findLast((message) => message.role === "user").id : null;
  const requests = [...shown.requests];
  const response = await post(`${shown.path}/stop`, { messageId }).catch(() => null);
  if (response?.status !== 200) for (const request of requests) request.abort();
  refresh(shown);
}

function act({ action, approval }) {
  if (chat.requests.size) return;
  const [prompt, answer] = chat.messages.slice(-2);
  const decision = { id: approval, approved: action === "approve" };
  $("text").focus();
  if (action === "resume") {
    // The server answers a "regenerate" with the whole turn again.
    return stream({ trigger: "regenerate-message", messages: [{ ...prompt, parts: [] }] }, answer, () => (answer.parts = []));
  }
  const decided = { type: "tool-", state: "approval-responded", approval: decision };
  stream({ messages: [{ role: "assistant", parts: [decided] }] }, answer, () => {
    const part = answer.parts.find((each) => each.approval?.id === approval);
    Object.assign(part, { state: "approval-responded", toolMetadata: { ...part.toolMetadata, status: "running" } });
  });
}

function attach(files) {
  attachments = files;
  $("attached").replaceChildren(
    ...files.map((file) => {
      const button = element("button", { type: "button", "aria-label": `Remove ${file.filename}` }, `${file.filename} ×`);
      button.onclick = () => attach(attachments.filter((other) => other !== file));
      return button;
    }),
  );
}

function readFiles(files) {
  for (const file of files) {
    if (file.size > limits.attachmentBytes) {
      notify(`${file.name} is too large. An attachment may have ${limits.attachmentBytes.toLocaleString("en")} bytes.`);
      continue;
    }
    const reader = new FileReader();
    const mediaType = file.type || "application/octet-stream";
    reader.onload = () => attach([...attachments, { type: "file", filename: file.name, mediaType, url: reader.result }]);
    reader.onerror = () => notify(`${file.name} cannot be read.`);
    reader.readAsDataURL(file);
  }
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  send();
};
$("text").onkeydown = (event) => {
  // A phone has no Shift+Enter, so there Enter breaks the line.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
  event.preventDefault();
  send();
};
$("text").onpaste = (event) => readFiles(event.clipboardData.files);
$("files").onchange = () => {
  readFiles([...$("files").files]);
  $("files").value = "";
};
$("attach").onclick = () => $("files").click();
$("stop").onclick = () => {
  $("text").focus();
  stop();
};
$("new").onclick = () => (location.hash = newId());
$("menu").onclick = () => $("menu").setAttribute("aria-expanded", $("menu").getAttribute("aria-expanded") === "false");
$("chats").onclick = () => $("menu").setAttribute("aria-expanded", "false");
$("log").onclick = ({ target }) => target.dataset.action && act(target.dataset);

$("scroller").onscroll = noteScroll;
addEventListener("keydown", (event) => event.key === "Escape" && stop());
addEventListener("hashchange", openChat);
addEventListener("focus", listChats);

openChat();
(async () => {
  for (let second = 1; ; second++) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    if (document.hidden) continue;
    await refresh(chat);
    if (second % 10 === 0) await listChats();
  }
})();
