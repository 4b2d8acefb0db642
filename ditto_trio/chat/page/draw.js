// Messages in the AI SDK's shape, drawn into the log. Only what has changed is replaced, so the reader keeps
// their place, their selection and their focus while an answer streams.

const STATUS_WORDS = { success: "done", not_started: "not started", unknown: "outcome unknown", paused: "waiting" };
const ENDINGS = { stopped: "Stopped.", interrupted: "This answer was cut off.", failed: "The agent failed." };
const drawnFrom = new WeakMap();

// Make `parent` hold one child for each of `values`, reusing those whose value is the same.
function patch(parent, values, draw) {
  values.forEach((value, place) => {
    const old = parent.children[place];
    const source = JSON.stringify(value);
    if (old && drawnFrom.get(old) === source) return;
    const node = draw(value);
    drawnFrom.set(node, source);
    if (!old) return parent.append(node);
    const focused = old.contains(document.activeElement);
    if (old.querySelector("details")?.open) node.querySelector("details")?.setAttribute("open", "");
    old.replaceWith(node);
    if (focused) (node.querySelector("summary") ?? node).focus({ preventScroll: true });
  });
  while (parent.children.length > values.length) parent.lastChild.remove();
}

function drawMessages(log, messages) {
  patch(log, messages.map(({ id, role }) => ({ id, role })), ({ role }) => element("div", { class: role }));
  messages.forEach((message, place) => {
    const parts = message.parts.filter((part) => part.type !== "step-start");
    const node = log.children[place];
    // A prompt never changes, and its attachments are too large to compare for every frame.
    if (message.role === "user") return node.firstChild ?? node.append(...parts.map(drawPromptPart));
    // A typed answer is JSON, which Markdown would mangle.
    const { output } = message.metadata;
    if (output !== undefined && parts.at(-1)?.type === "text") parts.splice(-1, 1, { type: "output", output });
    const ending = endingOf(message.metadata, parts, place === messages.length - 1);
    patch(node, ending ? [...parts, ending] : parts, drawAnswerPart);
  });
}

function endingOf({ status, error }, parts, isLast) {
  const ending = (text, action) => ({ type: "ending", status, text, action: isLast && action });
  if (status === "running") return ending(parts.length ? "Working…" : "Waiting for the model…");
  if (status === "paused") return ending("Waiting for approval. A new message withdraws the request.", "Check again");
  if (status === "finished") return parts.length ? null : ending("The model gave no answer.");
  return ending(error?.message ?? ENDINGS[status], status !== "stopped" && "Try again");
}

function drawPromptPart(part) {
  if (part.type === "text") return element("div", {}, part.text);
  if (part.url.startsWith("data:image/")) return element("img", { src: part.url, alt: part.filename ?? "An image" });
  return element("div", {}, element("code", {}, part.filename ?? part.mediaType));
}

function folded(className, summary, ...content) {
  return element("div", { class: className }, element("details", {}, element("summary", {}, summary), ...content));
}

function drawAnswerPart(part) {
  if (part.type === "text") return element("div", { class: "text" }, markdown(part.text));
  if (part.type === "output") return element("div", { class: "text" }, element("pre", {}, JSON.stringify(part.output, null, 2)));
  if (part.type === "reasoning") return folded("reasoning", "Reasoning", part.text);
  if (part.type === "data-subagent") {
    const { agent, kind, text } = part.data;
    return folded("subagent inner", `${agent} ${kind === "text" ? "writes" : "reasons"}`, text);
  }
  if (part.type !== "ending") return drawTool(part);
  const button = part.action ? element("button", { "data-action": "resume" }, part.action) : "";
  return element("div", { class: `ending ${part.status}` }, part.text, button);
}

function drawTool(part) {
  const { status, agent, within } = part.toolMetadata;
  const asks = part.state === "approval-requested";
  const name = part.type.slice("tool-".length);
  const block = (value, replacer) => element("pre", {}, typeof value === "string" ? value : JSON.stringify(value, replacer, 2));
  const result = status === "paused" ? undefined : part.output ?? part.errorText;
  const node = folded(
    `tool${within ? " inner" : ""}${asks ? " asks" : ""}`,
    [
      element("b", {}, within ? `${agent}: ${name}` : name),
      element("span", { class: `status ${status}` }, asks ? "needs approval" : STATUS_WORDS[status] ?? status),
    ],
    block(part.input),
    result === undefined ? "" : block(result, withoutMedia),
  );
  if (asks) {
    node.firstChild.open = true;
    const button = (label, action, className) =>
      element("button", { "data-action": action, "data-approval": part.approval.id, class: className }, label);
    node.append(limits.canApprove ? button("Approve", "approve", "main") : "", button("Deny", "deny", ""));
  }
  return node;
}

function withoutMedia(key, value) {
  return value?.type === "media" ? `[${value.mediaType ?? value.url}]` : value;
}

// Apply one chunk of the UI message stream to the answer that it belongs to.
function applyChunk(answer, chunk) {
  const { type, id, toolCallId, toolMetadata } = chunk;
  const [kind, phase] = type.split("-");
  const find = () => answer.parts.findLast((part) => (toolCallId ? part.toolCallId === toolCallId : part.id === id));
  const put = (fields) => (find() ? Object.assign(find(), fields) : answer.parts.push(fields));
  if (chunk.messageMetadata) answer.metadata = chunk.messageMetadata;
  if (type === "data-subagent") put(chunk);
  else if (phase === "start") answer.parts.push({ type: kind, id, text: "" });
  else if (phase === "delta") find().text += chunk.delta;
  else if (type === "tool-input-available") put({ type: `tool-${chunk.toolName}`, toolCallId, input: chunk.input, toolMetadata });
  else if (type === "tool-approval-request") put({ state: "approval-requested", approval: { id: chunk.approvalId } });
  else if (type === "tool-output-denied") put({ state: type, toolMetadata: { ...find().toolMetadata, status: "denied" } });
  else if (phase === "output") put({ state: type, output: chunk.output, errorText: chunk.errorText, toolMetadata });
}

// Say what is known of an answer whose stream broke, which is that nothing more is known.
function markCutOff(answer) {
  if (answer.metadata.status !== "running") return;
  answer.metadata = { status: "interrupted" };
  for (const { toolMetadata } of answer.parts) if (toolMetadata?.status === "running") toolMetadata.status = "unknown";
}
