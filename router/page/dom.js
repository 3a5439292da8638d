// Building and updating the page. Text is only ever inserted as text, never as HTML.
export const byId = (id) => document.getElementById(id);
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const clock = (milliseconds) => new Date(milliseconds).toTimeString().slice(0, 8);

export function duration(seconds) {
  if (seconds < 0.9995) return `${Number((seconds * 1000).toFixed(seconds < 0.1 ? 1 : 0))} ms`;
  return `${seconds < 100 ? seconds.toPrecision(3) : Math.round(seconds)} s`;
}

function filled(made, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const element = (tag, ...rest) => filled(document.createElement(tag), ...rest);
export const shape = (tag, ...rest) => filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

// Makes `parent` hold `children`, and changes only what differs. So focus, selected text and open
// details outlast a refresh. Elements with a data-key are matched by it, and other nodes by order.
export function update(parent, ...children) {
  const keyed = (nodes) => nodes.map((node, index) => [`${node.nodeName} ${node.dataset?.key ?? index}`, node]);
  const wanted = new Map(keyed(children.map((each) => (each instanceof Node ? each : new Text(each)))));
  const present = new Map(keyed([...parent.childNodes]));
  for (const [key, node] of present) if (!wanted.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, fresh] of wanted) {
    const node = present.get(key) ?? fresh;
    if (node !== fresh) imitate(node, fresh);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function imitate(node, fresh) {
  if (node instanceof Text) {
    if (node.data !== fresh.data) node.data = fresh.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  update(node, ...fresh.childNodes);
}
