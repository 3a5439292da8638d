// The list of requests. router/journal.py describes a request's fields.
import { byId, clock, counted, duration, element, shape, sum, update } from "./dom.js";

const PHASES = ["router", "queue", "prefill", "transfer", "decode"];
const MOST_REMEMBERED = 5000;
const ROWS_AT_A_TIME = 20;
const list = byId("requests");

class History {
  #instance = null;
  #ended = [];
  #underWay = [];

  take({ instance, now, ended, under_way }) {
    const placed = (row) => ({ ...row, key: `${instance}-${row.number}`, time: Date.now() - 1000 * (now - row.arrival) });
    if (instance !== this.#instance) {
      this.loseTouch(); // A new router knows nothing of the old one's requests.
      this.#ended.push(...this.#underWay);
    }
    // A request keeps the time at which it was first placed, so that its clock does not flicker.
    const known = new Map(this.#underWay.map((row) => [row.key, row.time]));
    const steady = (rows) => rows.map(placed).map((row) => ({ ...row, time: known.get(row.key) ?? row.time }));
    this.#instance = instance;
    this.#ended = [...this.#ended, ...steady(ended)].slice(-MOST_REMEMBERED);
    this.#underWay = steady(under_way);
  }

  loseTouch() {
    this.#underWay = this.#underWay.map((row) => ({ ...row, state: "unknown" }));
  }

  // The newest comes first.
  all() {
    const sameRouter = (a, b) => a.key.split("-")[0] === b.key.split("-")[0];
    return [...this.#ended, ...this.#underWay].sort((a, b) => (sameRouter(a, b) ? b.number - a.number : b.time - a.time));
  }
}

export const history = new History();
let rowsWanted = ROWS_AT_A_TIME;
let held = null; // the keys of the requests that there were when the list was held

function outcome({ state, status, moves }) {
  const words = { waiting: "waiting at the router", failed: `failed with ${status}`, abandoned: "client left" };
  return (words[state] ?? state) + (moves ? `, moved${moves > 1 ? ` ${moves} times` : ""}` : "");
}

const swatch = (phase) => element("i", { class: phase });

// Each bar has the full width, so that a short request's phases show as well as a long one's.
function bar(phases) {
  const lengths = PHASES.map((phase) => phases?.[phase] ?? 0);
  const percent = (seconds) => `${(100 * seconds) / (sum(lengths) || 1)}%`;
  const part = (phase, at) =>
    shape("rect", { class: phase, x: percent(sum(lengths.slice(0, at))), width: percent(lengths[at]), height: "100%" });
  return shape("svg", { class: "bar", "aria-hidden": true }, ...PHASES.map(part));
}

function detail(request) {
  const fact = (name, seconds, ...before) =>
    element("div", { "data-key": name }, element("dt", {}, ...before, name), element("dd", {}, seconds == null ? "–" : duration(seconds)));
  const attempt = ({ after, decode, prefill, failure }) =>
    element("li", {}, `After ${duration(after)}: decode at ${decode}${prefill ? `, prefill at ${prefill}` : ""}. ${failure ?? ""}`);
  return element(
    "div",
    { class: "detail" },
    element("p", {}, element("code", {}, request.id), " ", element("button", {}, "Copy id"), ` ${request.route}`),
    element(
      "dl",
      {},
      ...PHASES.map((phase) => fact(phase, request.phases?.[phase], swatch(phase))),
      fact("first token", request.first_token),
      fact("each later token", request.token_gap),
    ),
    element("ol", {}, ...request.attempts.map(attempt)),
  );
}

function row(request) {
  const { key, id, time, state, seconds, phases, prompt_tokens, output_tokens } = request;
  const tone = { finished: "good", running: "busy", waiting: "busy", abandoned: "", unknown: "" }[state] ?? "bad";
  const tokens = prompt_tokens === null ? "" : `${prompt_tokens} in, ${output_tokens} out, `;
  const summary = element(
    "summary",
    {},
    element("time", {}, clock(time)),
    element("code", {}, id),
    element("span", { class: `outcome ${tone}` }, outcome(request)),
    bar(phases),
    element("span", { class: "size" }, tokens + duration(seconds)),
  );
  return element("details", { class: "request", "data-key": key }, summary, detail(request));
}

export function showRequests() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const matches = (request) => {
    const workers = request.attempts.flatMap((each) => [each.decode, each.prefill]);
    const text = [request.id, request.route, outcome(request), clock(request.time), ...workers].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  // Newer requests do not push out one that is being read.
  const isInUse = (node) => node.open || node.contains(document.activeElement) || getSelection().containsNode(node, true);
  const inUse = new Set([...list.children].filter(isInUse).map((node) => node.dataset.key));
  const all = history.all();
  const found = all.filter((each) => (!held || held.has(each.key)) && matches(each));
  const shown = found.filter((each, at) => at < rowsWanted || inUse.has(each.key));
  update(list, ...shown.map(row));
  update(byId("requests-note"), all.length ? `Showing ${shown.length} of ${counted(all.length, "request")}.` : "None yet.");
  byId("more").hidden = shown.length === found.length;
}

export function loseTouch() {
  history.loseTouch();
  if (list.children.length) showRequests();
}

update(byId("legend"), ...PHASES.map((phase) => element("span", {}, swatch(phase), phase)));
byId("search").addEventListener("input", showRequests);
byId("more").addEventListener("click", () => {
  rowsWanted += 5 * ROWS_AT_A_TIME;
  showRequests();
});
byId("hold").addEventListener("change", ({ target }) => {
  held = target.checked ? new Set(history.all().map((each) => each.key)) : null;
  showRequests();
});
list.addEventListener("click", ({ target }) => {
  if (!target.matches("button")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  document.execCommand("copy"); // navigator.clipboard exists only on HTTPS and on loopback.
});
