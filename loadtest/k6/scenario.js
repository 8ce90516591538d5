// Sends the load that a generated ghz config describes: k6 run -e CONFIG=/path/to/steady-stream.json scenario.js
// It prints its results as JSON, which `make loadtest` checks against the thresholds.
import { SharedArray } from "k6/data";
import execution from "k6/execution";
import { Counter, Trend } from "k6/metrics";
import grpc from "k6/net/grpc";

const STATUSES = [
  "OK", "Canceled", "Unknown", "InvalidArgument", "DeadlineExceeded", "NotFound", "AlreadyExists", "PermissionDenied",
  "ResourceExhausted", "FailedPrecondition", "Aborted", "OutOfRange", "Unimplemented", "Internal", "Unavailable",
  "DataLoss", "Unauthenticated",
];
const MAX_USERS = 2000;

const config = JSON.parse(open(__ENV.CONFIG));
const data = new SharedArray("data", () => JSON.parse(open(config["data-file"])).map((item) => JSON.stringify(item)));
const method = config.call.replace(/\.(\w+)$/, "/$1");
const params = { metadata: config.metadata ?? {}, timeout: config.timeout };
const transport = config.cacert ? { tls: { cacerts: [open(config.cacert)] } } : { plaintext: Boolean(config.insecure) };
const client = new grpc.Client();
client.load([config.proto.replace(/[^/]+$/, "")], config.proto.split("/").pop());

const statuses = Object.fromEntries(STATUSES.map((name) => [name, new Counter(`status_${name}`)]));
const callSeconds = new Trend("call_seconds");
const firstTokenSeconds = new Trend("first_token_seconds");
const promptTokens = new Counter("prompt_tokens");
const cachedTokens = new Counter("cached_tokens");

// Converts ghz's constant or step schedule into k6 stages, each with a constant rate.
function arrivals() {
  const seconds = parseFloat(config.duration);
  const isStepped = config["load-schedule"] === "step";
  if (!isStepped && !config.rps) throw new Error("the config needs rps, or the step schedule");
  const stepSeconds = isStepped ? parseFloat(config["load-step-duration"]) : seconds;
  const stages = [];
  let rate = isStepped ? config["load-start"] : config.rps;
  let numCalls = 0;
  for (let start = 0; start < seconds; start += stepSeconds) {
    const length = Math.min(stepSeconds, seconds - start);
    stages.push({ target: rate, duration: "0s" }, { target: rate, duration: `${length}s` });
    numCalls += rate * length;
    if (isStepped) rate = Math.min(rate + config["load-step"], config["load-end"]);
  }
  // k6 skips the calls that are still due when its last stage ends. With an empty stage, late ones are sent too.
  stages.push({ target: 0, duration: "0s" }, { target: 0, duration: config.timeout });
  // A virtual user makes one call at a time, and k6 drops a call when no user is free.
  const preAllocatedVUs = Math.min(Math.ceil(numCalls) + 1, MAX_USERS);
  return { executor: "ramping-arrival-rate", stages, preAllocatedVUs, gracefulStop: config.timeout };
}

export const options = { scenarios: { load: arrivals() }, summaryTrendStats: ["p(95)", "count"] };

function render(item) {
  const letter = () => String.fromCharCode(97 + Math.floor(Math.random() * 26));
  return JSON.parse(item.replace(/\{\{randomString (\d+)\}\}/g, (_, n) => Array.from({ length: +n }, letter).join("")));
}

function count(code) {
  statuses[STATUSES[Number(code)] ?? String(code)].add(1);
}

function countUsage(response) {
  promptTokens.add(response.usage?.promptTokens ?? 0);
  cachedTokens.add(response.usage?.cachedTokens ?? 0);
}

function unary(request, elapsed) {
  const response = client.invoke(method, request, params);
  count(response.status);
  if (response.status !== grpc.StatusOK) return;
  callSeconds.add(elapsed());
  countUsage(response.message);
}

// In a Session, each request is counted by its own status, because the call ends with OK even if they all fail.
function streaming(requests, isSession, elapsed) {
  const stream = new grpc.Stream(client, method, params);
  const started = new Set();
  let failed = false;
  stream.on("data", (message) => {
    const response = isSession ? message.response : message;
    if (response && !started.has(message.requestId)) firstTokenSeconds.add(elapsed());
    started.add(message.requestId);
    if (response) countUsage(response);
    if (message.done) count(message.error?.code ?? 0);
    if (message.error) failed = true;
  });
  stream.on("error", (error) => {
    failed = true;
    count(error.code);
  });
  stream.on("end", () => {
    if (failed) return;
    if (!isSession) count(0);
    callSeconds.add(elapsed());
  });
  requests.forEach((request) => stream.write(request));
  stream.end();
}

let connected = false;

export default function () {
  try {
    if (!connected) client.connect(config.host, { ...transport, timeout: "10s" });
    connected = true;
  } catch (error) {
    console.error(String(error));
    return statuses.Unavailable.add(1);
  }
  const start = Date.now();
  const elapsed = () => (Date.now() - start) / 1000;
  if (method.endsWith("/Session")) return streaming(Array.from(data, render), true, elapsed);
  const request = render(data[execution.scenario.iterationInTest % data.length]);
  return method.endsWith("/Generate") ? unary(request, elapsed) : streaming([request], false, elapsed);
}

export function handleSummary({ metrics }) {
  const total = (name) => metrics[name]?.values.count ?? 0;
  const p95 = (name) => (total(name) ? metrics[name].values["p(95)"] : null);
  const counts = [...STATUSES.map((name) => [name, total(`status_${name}`)]), ["NotSent", total("dropped_iterations")]];
  const report = {
    statuses: Object.fromEntries(counts.filter(([, number]) => number)),
    p95_seconds: p95("call_seconds"),
    first_token_p95_seconds: p95("first_token_seconds"),
    cached_share: total("prompt_tokens") ? total("cached_tokens") / total("prompt_tokens") : null,
  };
  return { stdout: `${JSON.stringify(report)}\n` };
}
