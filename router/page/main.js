// Polls the router once a second for its workers' activity, and shows it.
import { enableAsking } from "./ask.js";
import { showExperts, showLatency, showTimeline, showWorkers } from "./views.js";

const POLL_MS = 1000;
const HISTORY_SECONDS = 600;
const MOST_REMEMBERED = 2000;

const byId = (id) => document.getElementById(id);
const headers = () => (byId("key").value ? { Authorization: `Bearer ${byId("key").value}` } : {});
const history = new Map(); // Workers report only recent requests, so the page keeps older ones.

function remember(workers, now) {
  for (const worker of workers) {
    for (const request of worker.activity?.requests ?? []) {
      history.set(`${worker.id} ${request.number}`, { ...request, start: now - request.age });
    }
  }
  for (const [key, request] of history) {
    if (history.size > MOST_REMEMBERED || now - request.start > HISTORY_SECONDS) history.delete(key);
  }
  return [...history.values()].sort((a, b) => a.start - b.start);
}

function say(text, good) {
  Object.assign(byId("status"), { textContent: text, className: good ? "" : "bad" });
}

async function refresh() {
  const reply = await fetch("activity", { headers: headers(), signal: AbortSignal.timeout(10000) });
  if (reply.status === 401) {
    byId("key-field").hidden = false;
    return say("This server needs its API key.", false);
  }
  const workers = await reply.json();
  const now = performance.now() / 1000;
  const requests = remember(workers, now);
  const healthy = workers.filter((worker) => worker.healthy).length;
  say(`${healthy} of ${workers.length} workers are healthy`, healthy === workers.length);
  showWorkers(byId("workers"), workers);
  const answered = requests.filter((each) => each.output_tokens > 0);
  const longer = answered.filter((each) => each.output_tokens > 1);
  showLatency(byId("first-token"), answered, now, (r) => r.queue + r.prefill + r.transfer);
  showLatency(byId("later-tokens"), longer, now, (r) => r.decode / (r.output_tokens - 1));
  showExperts(byId("experts"), byId("experts-note"), workers);
  showTimeline(byId("timeline"), requests);
}

enableAsking(byId, headers);
for (;;) {
  if (!document.hidden) await refresh().catch(() => say("The router does not answer.", false));
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
