// Drives chat servers with the real clients from npm: node clients.cjs URL...
const assert = require("node:assert/strict");
const ai = require("ai");
const { HttpAgent } = require("@ag-ui/client");

const PNG = "iVBORw0KGgo=";
const stored = async (url, id, query = "") => (await fetch(`${url}/conversations/${id}${query}`)).json();
const stop = (url, id) => fetch(`${url}/conversations/${id}/stop`, { method: "POST" });

async function until(condition) {
  for (const deadline = Date.now() + 60_000; !(await condition()); ) {
    assert(Date.now() < deadline, `Never true: ${condition}`);
    await new Promise((resolve) => setTimeout(resolve, 10));
  }
}

// What useChat holds, without React.
class Chat extends ai.AbstractChat {
  constructor(url, id, messages = []) {
    const state = {
      status: "ready",
      messages,
      pushMessage: (message) => (state.messages = [...state.messages, structuredClone(message)]),
      replaceMessage: (place, message) => (state.messages = state.messages.with(place, structuredClone(message))),
      snapshot: structuredClone,
    };
    super({
      id,
      state,
      transport: new ai.DefaultChatTransport({ api: `${url}/ai-sdk` }),
      sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithApprovalResponses,
      onToolCall: () => assert.fail("The client was asked to run a tool."),
    });
  }

  get outline() {
    return outline(this.lastMessage);
  }

  async decide(approved) {
    const { approval } = this.lastMessage.parts.find((part) => part.state === "approval-requested");
    await this.addToolApprovalResponse({ id: approval.id, approved });
    await until(() => this.error || (this.status === "ready" && this.lastMessage.metadata.status === "finished"));
    assert.ifError(this.error);
  }
}

function outline({ parts }) {
  return parts.map((part) => (part.toolCallId ? `${part.type} ${part.state}` : part.text ?? part.data?.text ?? part.type));
}

async function aiSdk(url) {
  let chat = new Chat(url, "sdk");
  const reloaded = async () => ai.validateUIMessages({ messages: (await stored(url, "sdk")).messages });

  await chat.sendMessage({ text: "call look_up" });
  assert.deepEqual(chat.outline, [
    "step-start", "A tool will know.", "One moment.", "tool-look_up output-available",
    "step-start", "Result: Order 7 has shipped.",
  ]);
  assert.equal(chat.lastMessage.parts[1].type, "reasoning");
  assert.deepEqual(chat.lastMessage.parts[3].input, { order: 7 });

  await chat.sendMessage({ text: "What is this?", files: [{ type: "file", mediaType: "image/png", url: `data:image/png;base64,${PNG}` }] });
  assert.equal(chat.outline.at(-1), `I see image/png ${PNG}`);

  await chat.sendMessage({ text: "call refund" });
  await chat.decide(false);
  assert(chat.outline.includes("tool-refund output-denied"), chat.outline);

  await chat.sendMessage({ text: "ask call refund" });
  assert.deepEqual((await reloaded()).map(outline), chat.messages.map(outline));
  chat = new Chat(url, "sdk", await reloaded());
  await chat.decide(true);
  assert.deepEqual(chat.outline, [
    "step-start", "tool-clerk output-available", "A tool will know.", "One moment.", "tool-refund output-available",
    "Result: Order 7 was refunded.", "step-start", "Result: Result: Order 7 was refunded.",
  ]);

  const waiting = chat.sendMessage({ text: "call wait" });
  await until(() => chat.outline.includes("tool-wait input-available"));
  await stop(url, "sdk");
  await waiting;
  assert.deepEqual([chat.status, chat.outline.at(-1)], ["ready", "tool-wait output-error"]);

  await chat.sendMessage({ text: "flaky whole" });
  assert.match(chat.error.message, /MODEL_DOWN/);
  await chat.regenerate();
  assert.deepEqual([chat.status, chat.outline.at(-1)], ["ready", "whole"]);

  chat.sendMessage({ text: "hang" });
  await until(() => chat.outline.includes("Once upon"));
  await chat.stop();
  await until(async () => (await stored(url, "sdk")).status === "stopped");
  assert.deepEqual((await reloaded()).map(outline), chat.messages.map(outline));

  await chat.sendMessage({ text: "x".repeat(100_001) });
  assert.match(chat.error.message, /too long/);
}

async function agUi(url) {
  const agent = new HttpAgent({ url: `${url}/ag-ui`, threadId: "ag" });
  let events;
  const run = async (content, options) => {
    events = [];
    if (content) agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    const { newMessages } = await agent.runAgent(options, { onEvent: ({ event }) => void events.push(event) });
    return newMessages.map(brief);
  };
  const brief = ({ role, content, toolCalls, subagentRunId }) =>
    `${subagentRunId ? "inner " : ""}${role}: ${toolCalls?.[0].function.name ?? content}`;
  const answer = (entry) => ({ resume: agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...entry })) });

  assert.deepEqual(await run("call look_up"), [
    "reasoning: A tool will know.", "assistant: One moment.", "assistant: look_up", "tool: Order 7 has shipped.",
    "assistant: Result: Order 7 has shipped.",
  ]);
  const image = { type: "image", source: { type: "data", value: PNG, mimeType: "image/png" } };
  assert.deepEqual(await run([image, { type: "text", text: "What is this?" }]), [`assistant: I see image/png ${PNG}`]);

  await run("ask call refund");
  assert.equal(events.find(({ type }) => type === "SUBAGENT_STARTED").name, "clerk");
  assert.deepEqual((await stored(url, "ag", "?format=ag-ui")).interrupts, agent.pendingInterrupts);
  assert.deepEqual((await run(null, answer({ status: "resolved", payload: { approved: true } }))).sort(), [
    "assistant: Result: Result: Order 7 was refunded.", "inner assistant: Result: Order 7 was refunded.",
    "inner tool: Order 7 was refunded.", "tool: Result: Order 7 was refunded.",
  ]);

  const waiting = run("ask call wait");
  await until(() => events.some(({ toolCallName }) => toolCallName === "wait"));
  await stop(url, "ag");
  await waiting;
  assert.equal(events.at(-1).outcome.type, "cancelled");
  const { messages } = await stored(url, "ag", "?format=ag-ui");
  assert.deepEqual(messages.map(({ id }) => id).sort(), agent.messages.map(({ id }) => id).sort());

  await run("call refund");
  assert.deepEqual(await run("say Never mind", answer({ status: "cancelled" })), ["assistant: Never mind"]);

  await run("empty");
  assert.equal(events.at(-1).type, "RUN_ERROR");
}

// The clients only warn of an event that they had to repair or drop.
console.warn = (...words) => assert.fail(words.join(" "));

(async () => {
  for (const url of process.argv.slice(2)) {
    await aiSdk(url);
    await agUi(url);
  }
  console.log("done");
})();
