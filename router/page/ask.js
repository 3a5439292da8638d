// The box that sends a prompt and streams its answer.
async function* chunksOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", read; !(read = await reader.read()).done; ) {
    const events = (held + read.value).split("\n\n");
    held = events.pop();
    for (const event of events) {
      if (event.startsWith("data: {")) yield JSON.parse(event.slice("data: ".length));
    }
  }
}

async function ask(content, headers, signal, answer) {
  const sent = performance.now();
  const reply = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { ...headers, "Content-Type": "application/json" },
    body: JSON.stringify({ messages: [{ role: "user", content }], stream: true }),
    signal,
  });
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  const times = [];
  for await (const chunk of chunksOf(reply)) {
    if (chunk.error) throw new Error(chunk.error.message);
    const { delta } = chunk.choices[0];
    answer.textContent += (delta.reasoning ?? "") + (delta.content ?? "");
    times.push(performance.now() - sent);
  }
  return `${times.length} tokens in ${(times.at(-1) / 1000).toFixed(1)} s, the first after ${Math.round(times[0])} ms`;
}

export function enableAsking(byId, headers) {
  const [prompt, button, answer, note] = ["prompt", "send", "answer", "answer-note"].map(byId);
  let running = null;
  byId("ask").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (running) return running.abort();
    running = new AbortController();
    [button.textContent, answer.textContent, note.textContent] = ["Stop", "", ""];
    try {
      note.textContent = await ask(prompt.value || prompt.placeholder, headers(), running.signal, answer);
    } catch (error) {
      note.textContent = running.signal.aborted ? "Stopped." : error.message;
    }
    [running, button.textContent] = [null, "Send"];
  });
}
