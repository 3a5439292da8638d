// A conversation with the model. A message that is sent during an answer waits for its turn.
import { byId, counted, duration, element } from "./dom.js";

const [log, prompt, stop] = ["conversation", "prompt", "stop"].map(byId);

async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", read; !(read = await reader.read()).done; ) {
    const events = (held + read.value).split("\n\n");
    held = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The answer broke off.");
}

// Keeps the end in sight, unless the reader has scrolled away from it.
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

async function refusal(reply) {
  if (reply.status === 401) return "The API key is missing or wrong.";
  const body = await reply.json().catch(() => null);
  return body?.error?.message ?? `The server answered with status ${reply.status}.`;
}

// Streams an answer into `turn`, and returns a note on how it went.
async function answer(messages, turn, headers, signal) {
  const sent = performance.now();
  const elapsed = () => (performance.now() - sent) / 1000;
  const reply = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { ...headers, "Content-Type": "application/json" },
    body: JSON.stringify({ messages, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  if (!reply.ok) throw new Error(await refusal(reply));
  let first, tokens, isCut;
  for await (const { error, choices, usage } of chunksOf(reply)) {
    if (error) throw new Error(error.message);
    first ??= elapsed();
    tokens = usage?.completion_tokens ?? tokens;
    for (const { delta, finish_reason } of choices) {
      isCut ||= finish_reason === "length";
      following(() => {
        if (delta.reasoning) turn.reasoning.append(delta.reasoning);
        if (delta.content) turn.content.append(delta.content);
        turn.note.textContent = "";
      });
    }
  }
  const size = tokens === undefined ? "Answered" : counted(tokens, "token");
  return `${size} in ${duration(elapsed())}, the first after ${duration(first)}.${isCut ? " It was cut at the limit of its length." : ""}`;
}

export function enableChat(headers) {
  let [messages, waiting, running] = [[], [], null];

  // A question without an answer is left out of later requests, or one that is too long would make
  // them all fail.
  async function take(turn) {
    const [history, question] = [messages, { role: "user", content: turn.question }];
    running = new AbortController();
    turn.note.textContent = "Waiting for the first token";
    let note;
    try {
      note = await answer([...history, question], turn, headers(), running.signal);
    } catch (error) {
      const failure = error instanceof TypeError ? "The connection to the server failed." : error.message;
      note = running.signal.aborted ? "Stopped." : failure;
      turn.note.classList.toggle("bad", !running.signal.aborted);
    }
    if (turn.content.textContent) history.push(question, { role: "assistant", content: turn.content.textContent });
    following(() => (turn.note.textContent = note));
  }

  byId("ask").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (!prompt.value.trim()) return;
    const [reasoning, content, note] = ["reasoning", "answer", "note"].map((name) => element("p", { class: name }));
    waiting.push({ question: prompt.value, reasoning, content, note });
    note.textContent = "Waiting for the answer above";
    log.append(element("p", { class: "question" }, prompt.value), reasoning, content, note);
    [log.scrollTop, prompt.value] = [log.scrollHeight, ""];
    byId("ask").scrollIntoView({ block: "nearest" });
    if (running) return;
    [stop.disabled, log.ariaBusy] = [false, "true"];
    while (waiting.length) await take(waiting.shift());
    [running, stop.disabled, log.ariaBusy] = [null, true, "false"];
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("ask").requestSubmit();
  });
  stop.addEventListener("click", () => running?.abort());
  byId("forget").addEventListener("click", () => {
    [messages, waiting] = [[], []];
    running?.abort();
    log.replaceChildren();
    prompt.focus();
  });
}
