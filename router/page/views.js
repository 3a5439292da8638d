// The page's tables and charts. Text from the server is never inserted as HTML.
const PHASES = ["queue", "prefill", "transfer", "decode"];
const TIMELINE_ROWS = 20;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const duration = (s) => (s < 1 ? `${Number((s * 1000).toPrecision(3))} ms` : `${s.toFixed(1)} s`);

export function showWorkers(body, workers) {
  const cell = (...children) => element("td", {}, ...children);
  const row = ({ id, role, healthy, draining, problem, fingerprint, differs_in, activity }) => {
    const health = healthy ? (draining ? "draining" : "healthy") : "down";
    const usage = activity?.kv_usage;
    return element(
      "tr",
      {},
      cell(id),
      cell(role),
      element("td", { className: healthy ? "good" : "bad", title: problem ?? "" }, health),
      differs_in.length
        ? element("td", { className: "bad", title: fingerprint ?? "" }, `differs in ${differs_in.join(", ")}`)
        : cell(fingerprint ?? "–"),
      cell(activity?.running ?? "–"),
      cell(activity?.waiting ?? "–"),
      activity ? cell(element("meter", { value: usage }), `${(100 * usage).toFixed(1)}%`) : cell("–"),
    );
  };
  body.replaceChildren(...workers.map(row));
}

// Draws one dot for each request, at the time that it arrived.
export function showLatency(svg, requests, now, latency) {
  const [left, right, top, bottom] = [56, 594, 8, 110];
  const span = 30 * Math.ceil(Math.max(30, now - (requests[0]?.start ?? now)) / 30);
  const highest = Math.max(0.001, ...requests.map(latency));
  const step = 10 ** Math.floor(Math.log10(highest));
  const ceiling = Math.ceil(highest / step) * step;
  const y = (seconds) => bottom - (seconds / ceiling) * (bottom - top);
  const grid = [0, ceiling / 2, ceiling].flatMap((level) => [
    shape("line", { x1: left, x2: right, y1: y(level), y2: y(level) }),
    shape("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, duration(level)),
  ]);
  const dots = requests.map((each) => {
    const cx = right - ((now - each.start) / span) * (right - left);
    return shape("circle", { cx, cy: y(latency(each)), r: 3 });
  });
  svg.replaceChildren(
    ...grid,
    ...dots,
    shape("text", { x: left, y: bottom + 16 }, `${span} s ago`),
    shape("text", { x: right, y: bottom + 16, "text-anchor": "end" }, "now"),
  );
}

// Draws one pixel for each layer and expert: blue below the layer's mean load, and orange above it.
export function showExperts(canvas, note, workers) {
  const all = workers.map((worker) => worker.activity?.expert_loads).filter((each) => each?.length);
  canvas.hidden = all.length === 0;
  if (canvas.hidden) {
    note.textContent = "No worker reports any experts.";
    return;
  }
  const loads = all[0].map((layer, l) => layer.map((_, e) => sum(all.map((w) => w[l]?.[e] ?? 0))));
  [canvas.width, canvas.height] = [loads[0].length, loads.length];
  const context = canvas.getContext("2d");
  let busiest = 1;
  loads.forEach((layer, row) => {
    const mean = sum(layer) / layer.length;
    layer.forEach((load, column) => {
      const ratio = mean ? load / mean : 1;
      const lightness = 94 - 50 * Math.min(1, Math.abs(Math.log2(ratio)) / 3);
      context.fillStyle = `hsl(${ratio > 1 ? 25 : 212} 80% ${lightness}%)`;
      context.fillRect(column, row, 1, 1);
      busiest = Math.max(busiest, ratio);
    });
  });
  note.textContent =
    `${canvas.height} layers down and ${canvas.width} experts across, since the workers started. ` +
    `Orange is above a layer's mean. The busiest has ${busiest.toFixed(1)} times that.`;
}

export function showTimeline(list, all) {
  const requests = all.slice(-TIMELINE_ROWS);
  const length = (request) => sum(PHASES.map((phase) => request[phase]));
  const first = requests[0]?.start;
  const span = Math.max(...requests.map((each) => each.start + length(each))) - first || 1;
  const bar = (seconds, properties) => {
    const made = element("div", properties);
    made.style.width = `${(100 * seconds) / span}%`;
    return made;
  };
  const row = (request) => {
    const phases = PHASES.map((phase) =>
      bar(request[phase], { className: phase, title: `${phase}: ${duration(request[phase])}` }),
    );
    const time = request.ended ? duration(length(request)) : "running";
    return element(
      "div",
      { className: "request" },
      element("span", { title: request.request }, request.request),
      element("div", { className: "track" }, bar(request.start - first), ...phases),
      element("span", {}, `${request.prompt_tokens} in, ${request.output_tokens} out, ${time}`),
    );
  };
  const nothing = element("p", { className: "note" }, "None yet.");
  list.replaceChildren(...(requests.length ? requests.reverse().map(row) : [nothing]));
}
