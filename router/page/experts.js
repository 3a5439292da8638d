// The load of each expert, as a grid of layers by experts. A pointer or the arrow keys choose one.
import { byId, shape, sum, update } from "./dom.js";

const BUSIEST = 3;
const canvas = byId("expert-grid");

let cells = []; // [layers, experts]
let chosen = null; // its row and column

const describe = ({ layer, column, ratio }) => `layer ${layer}, expert ${column} (${ratio.toFixed(1)}×)`;

// Adds up the workers that have the same layers and experts as the first.
function cellsOf(workers) {
  const all = workers.map((worker) => worker.activity).filter((each) => each?.expert_loads.length);
  const form = (each) => `${each.expert_loads.map((layer) => layer.length)}`;
  const alike = all.filter((each) => form(each) === form(all[0]));
  return (all[0]?.expert_loads ?? []).map((experts, row) => {
    const loads = experts.map((_, column) => sum(alike.map((each) => each.expert_loads[row][column])));
    const [mean, layer] = [sum(loads) / loads.length, all[0].expert_layers[row] ?? row];
    return loads.map((load, column) => ({ row, column, layer, load, ratio: mean ? load / mean : 1 }));
  });
}

function drawGrid() {
  [canvas.width, canvas.height] = [cells[0].length, cells.length];
  const context = canvas.getContext("2d");
  for (const { row, column, ratio } of cells.flat()) {
    const lightness = 94 - 50 * Math.min(1, Math.abs(Math.log2(ratio)) / 3);
    context.fillStyle = `hsl(${ratio > 1 ? 25 : 212} 80% ${lightness}%)`;
    context.fillRect(column, row, 1, 1);
  }
}

function drawLabels() {
  const { offsetLeft: left, offsetWidth, offsetHeight } = canvas;
  const [width, height] = [offsetWidth / canvas.width, offsetHeight / canvas.height];
  const spaced = (items, size, room) => items.filter((_, at) => at % 2 ** Math.max(0, Math.ceil(Math.log2(room / size))) === 0);
  const text = (x, y, anchor, words, more) => shape("text", { x, y, "text-anchor": anchor, ...more }, words);
  const cell = chosen && cells[chosen.row]?.[chosen.column];
  update(
    byId("expert-axes"),
    ...spaced(cells, height, 18).map(([{ row, layer }]) => text(left - 5, (row + 0.5) * height + 4, "end", layer)),
    ...spaced(cells[0], width, 28).map(({ column }) => text(left + (column + 0.5) * width, offsetHeight + 14, "middle", column)),
    text(-offsetHeight / 2, 10, "middle", "layer", { transform: "rotate(-90)" }),
    text(left + offsetWidth / 2, offsetHeight + 29, "middle", "expert"),
    ...(cell ? [shape("rect", { x: left + cell.column * width, y: cell.row * height, width, height })] : []),
  );
  update(byId("expert"), cell ? `Chosen ${cell.load.toLocaleString("en")} times: ${describe(cell)}` : "");
}

function choose(row, column) {
  const within = (value, count) => Math.min(count - 1, Math.max(0, Math.floor(value)));
  chosen = { row: within(row, canvas.height), column: within(column, canvas.width) };
  drawLabels();
}

export function showExperts(workers) {
  cells = cellsOf(workers);
  byId("experts").hidden = !cells.length;
  if (!cells.length) {
    update(byId("expert"));
    return update(byId("experts-note"), "No worker reports any experts.");
  }
  drawGrid();
  drawLabels();
  const busiest = cells.flat().filter((cell) => cell.load).sort((a, b) => b.ratio - a.ratio).slice(0, BUSIEST);
  const listed = busiest.length ? `Busiest: ${busiest.map(describe).join("; ")}.` : "No expert has been chosen yet.";
  update(byId("experts-note"), `Orange is above a layer's mean since the workers started. ${listed}`);
}

for (const name of ["pointerdown", "pointermove"]) {
  canvas.addEventListener(name, ({ offsetX, offsetY }) =>
    choose((offsetY / canvas.offsetHeight) * canvas.height, (offsetX / canvas.offsetWidth) * canvas.width),
  );
}
canvas.addEventListener("keydown", (event) => {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step) return;
  event.preventDefault();
  if (chosen) choose(chosen.row + step[0], chosen.column + step[1]);
  else choose(0, 0);
});
