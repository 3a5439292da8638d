// The charts of latency, with one dot for each request at the time that it arrived.
import { byId, duration, shape, update } from "./dom.js";

const SHOWN_SECONDS = 600;

function chart(name, requests, field) {
  const age = (request) => (Date.now() - request.time) / 1000;
  const shown = requests.filter((each) => each[field] !== null && age(each) <= SHOWN_SECONDS);
  const values = shown.map((each) => each[field]).sort((a, b) => a - b);
  const svg = byId(name);
  const [left, right, top, bottom] = [56, svg.clientWidth - 6, 8, svg.clientHeight - 20];
  const span = 30 * Math.ceil(Math.max(30, ...shown.map(age)) / 30);
  const highest = Math.max(0.001, ...values);
  const step = 10 ** Math.floor(Math.log10(highest));
  const ceiling = Math.ceil(highest / step) * step;
  const y = (seconds) => bottom - (seconds / ceiling) * (bottom - top);
  const grid = [0, ceiling / 2, ceiling].flatMap((level) => [
    shape("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
    shape("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, duration(level)),
  ]);
  svg.replaceChildren(
    ...grid,
    ...shown.map((each) => shape("circle", { cx: right - (age(each) / span) * (right - left), cy: y(each[field]), r: 3 })),
    shape("text", { x: left, y: bottom + 16 }, `${span} s ago`),
    shape("text", { x: right, y: bottom + 16, "text-anchor": "end" }, "now"),
  );
  const median = (values[(values.length - 1) >> 1] + values[values.length >> 1]) / 2;
  update(byId(`${name}-note`), values.length ? `: median ${duration(median)}, longest ${duration(values.at(-1))}` : "");
}

export function showLatency(requests) {
  chart("first-token", requests, "first_token");
  chart("later-tokens", requests, "token_gap");
}
