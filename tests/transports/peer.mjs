// A peer that speaks only the plain protocol. `node peer.mjs ROLE ...` prints what it saw as JSON.
import { spawn } from "node:child_process";
import { createServer } from "node:http";

const [role, ...args] = process.argv.slice(2);
const protocol = "ditto:invoke:1";
const token = process.env.DITTO_TRANSPORT_HTTP_WORKER_TOKEN;
const headers = { "content-type": "application/json", "x-ditto-protocol": "1" };

function work({ id, node, payload, ...rest }) {
  if (node !== "JS.DOUBLE" || Object.values(rest).includes(null)) throw new Error("refused");
  return { invocationId: id, payload: { kind: "inline", value: [payload.value, payload.value] } };
}

const calls = [["LAB.ECHO", { text: "é\u2028😀", none: null }], ["LAB.FAIL", "plain"], ["LAB.COUNT", { to: 3 }]];
const envelopes = calls.map(([node, value], n) => ({
  id: `call-${n}`,
  node,
  target: { workerId: "lab", workerType: "LAB", hostId: "far", processId: "p" },
  payload: { kind: "inline", value },
}));

if (role === "serve-ipc") {
  process.send({ hello: "traffic of the application's own" });
  process.on("message", (message) => {
    if (message.protocol !== protocol || message.kind !== "request") return;
    const reply = { protocol, kind: "response", id: message.id };
    try {
      process.send({ ...reply, result: work(message.envelope) });
    } catch {
      process.send({ ...reply, error: "Worker invocation failed" });
    }
  });
} else if (role === "serve-http") {
  const server = createServer(async (request, response) => {
    const answer = (status, body) => response.writeHead(status, headers).end(JSON.stringify(body));
    if (request.url !== "/ditto/invoke") return answer(404, { error: "Not found" });
    if (request.headers.authorization !== `Bearer ${token}`) return answer(401, { error: "Unauthorized" });
    if (request.headers["x-ditto-protocol"] !== "1") return answer(400, { error: "Unsupported protocol" });
    const chunks = [];
    for await (const chunk of request) chunks.push(chunk);
    try {
      answer(200, work(JSON.parse(Buffer.concat(chunks))));
    } catch {
      answer(500, { error: "Worker invocation failed" });
    }
  });
  server.listen(0, "127.0.0.1", () => console.log(server.address().port));
} else if (role === "call-http") {
  const seen = [];
  for (const envelope of envelopes) {
    const response = await fetch(args[0], {
      method: "POST",
      headers: { ...headers, authorization: `Bearer ${token}` },
      body: JSON.stringify(envelope),
    });
    seen.push([response.status, response.headers.get("x-ditto-protocol"), await response.json()]);
  }
  console.log(JSON.stringify(seen));
} else if (role === "call-ipc") {
  const child = spawn(args[0], args.slice(1), { stdio: ["ignore", "ignore", "inherit", "ipc"] });
  const seen = [];
  child.send("traffic of the application's own");
  for (const envelope of envelopes) {
    child.send({ protocol, kind: "request", id: envelope.id, envelope });
    seen.push(await new Promise((resolve) => child.once("message", resolve)));
  }
  child.disconnect();
  const status = await new Promise((resolve) => child.once("exit", resolve));
  console.log(JSON.stringify({ seen, status }));
}
