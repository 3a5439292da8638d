// Polls the router once a second for its activity, and shows it.
import { enableChat } from "./chat.js";
import { byId, clock, counted, update } from "./dom.js";
import { showExperts } from "./experts.js";
import { showLatency } from "./latency.js";
import { history, loseTouch, showRequests } from "./requests.js";
import { showWorkers, summary } from "./workers.js";

const POLL_MS = 1000;
const REFUSED_POLL_MS = 60000; // The server logs every refusal. Typing a key ends this wait.
const TYPING_MS = 400;
const PATIENCE_MS = 6000; // The router itself waits 3 s for a silent worker.

let latest = null; // the router's last report, and the time of it
let refused = null; // the headers of the last poll, if it was refused for its key
let wake = () => {};

// A header holds bytes, so the key goes as UTF-8. No key has a control character.
function headers() {
  const key = byId("key").value.trim().replace(/\p{Cc}/gu, "\ufffd");
  const bytes = Array.from(new TextEncoder().encode(key), (byte) => String.fromCharCode(byte));
  return key ? { Authorization: `Bearer ${bytes.join("")}` } : {};
}

function say(text, tone) {
  update(byId("status"), text);
  byId("status").className = tone;
}

function show(report) {
  const { workers, requests } = report;
  const served = new Set(workers.map((worker) => worker.activity?.model).filter(Boolean));
  const model = [...served].join(", ") || latest?.model || report.model;
  latest = { ...report, model, at: Date.now() };
  document.body.classList.remove("stale");
  document.title = model ? `${model} – Baton` : "Baton";
  update(byId("model"), model);
  if (report.draining) {
    say(`Shutting down, with ${counted(requests.running + requests.waiting, "request")} left`, "busy");
  } else if (report.paused) {
    say(`Paused. New requests ${report.paused === "keep" ? "wait" : "are refused"}.`, "busy");
  } else {
    say(...summary(workers));
  }
  update(byId("counts"), `Requests: ${requests.running} on workers, ${requests.waiting} waiting at the router`);
  history.take(requests);
  showWorkers(workers);
  showLatency(history.all());
  showExperts(workers);
  showRequests();
}

// Without a report, nothing on the page may go on claiming to be healthy or running.
function showNoReport(why) {
  say(why, "bad");
  document.body.classList.add("stale");
  update(byId("counts"));
  showWorkers((latest?.workers ?? []).map((each) => ({ ...each, state: "unknown", activity: null })));
  loseTouch();
}

function silence() {
  if (!latest) return "The server cannot be reached.";
  const what = latest.draining ? "has shut down" : "has stopped, or cannot be reached";
  return `The server ${what}. It last answered at ${clock(latest.at)}.`;
}

async function refresh() {
  const sent = headers();
  let reply, report;
  refused = null;
  try {
    const cursor = encodeURIComponent(latest?.requests.cursor ?? "");
    reply = await fetch(`activity?cursor=${cursor}`, { headers: sent, signal: AbortSignal.timeout(PATIENCE_MS) });
    report = reply.ok && (await reply.json());
  } catch {
    return showNoReport(silence());
  }
  if (report) return show(report);
  if (reply.status !== 401) return showNoReport(`The server answers with status ${reply.status}.`);
  [refused, byId("key-field").hidden] = [sent, false];
  showNoReport(sent.Authorization ? "That key is wrong." : "This server needs its API key.");
}

enableChat(headers);
let typing;
byId("key").addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(() => wake(), TYPING_MS);
});
document.addEventListener("visibilitychange", () => wake());
window.addEventListener("resize", () => wake());
for (;;) {
  if (!document.hidden) await refresh().catch(reportError);
  const isSameKey = refused && refused.Authorization === headers().Authorization;
  await new Promise((resolve) => setTimeout((wake = resolve), isSameKey ? REFUSED_POLL_MS : POLL_MS));
}
