// The table of workers, and the fleet's state in one line.
import { byId, counted, element, update } from "./dom.js";

const TONES = { healthy: "good", down: "bad", refused: "bad", failing: "bad", "set aside": "bad", unknown: "" };
const tone = (state) => TONES[state] ?? "busy";

// Returns a line, and its tone.
export function summary(workers) {
  const states = workers.map((worker) => worker.state);
  if (!workers.length) return ["There are no workers.", "bad"];
  if (states.every((state) => state === "loading")) return ["Loading the model", "busy"];
  const kinds = [...new Set(states)].sort();
  const counts = kinds.map((kind) => `${states.filter((state) => state === kind).length} ${kind}`);
  const serves = workers.some((worker) => worker.role === "decode" && ["healthy", "failing"].includes(worker.state));
  const line = `${counted(workers.length, "worker")}: ${counts.join(", ")}`;
  const worst = ["bad", "busy", "good"].find((each) => kinds.map(tone).includes(each));
  return [serves ? line : `${line}. No decode worker takes requests.`, worst === "good" && !serves ? "bad" : worst];
}

function rows({ id, role, state, problem, fingerprint, differs_in, activity }) {
  const cell = (label, ...children) => element("td", { "data-label": label }, ...children);
  const usage = activity ? [element("meter", { value: activity.kv_usage }), `${(100 * activity.kv_usage).toFixed(1)}%`] : ["–"];
  const unlike = state !== "unknown" && differs_in.length > 0;
  const remarks = [
    tone(state) === "bad" && problem,
    fingerprint && (unlike ? `${fingerprint} differs in ${differs_in.join(", ")}` : fingerprint),
  ];
  return [
    element(
      "tr",
      { "data-key": `${role} ${id}`, class: "worker" },
      element("td", {}, id),
      element("td", {}, role),
      element("td", { class: `state ${tone(state)}` }, state),
      cell("running", activity?.running ?? "–"),
      cell("waiting", activity?.waiting ?? "–"),
      cell("KV", ...usage),
    ),
    element(
      "tr",
      { "data-key": `${role} ${id} remarks`, class: "remarks" },
      element("td", { colspan: 6, class: unlike ? "bad" : "" }, remarks.filter(Boolean).join(" · ")),
    ),
  ];
}

export const showWorkers = (workers) => update(byId("workers"), ...workers.flatMap(rows));
