// The conversation. It lives in this tab alone, as does the API key.

import { element, markdown } from "./markdown.js";

const $ = (id) => document.getElementById(id);
const options = $("options").elements;
const NUMBERS = ["temperature", "top_p", "top_k", "max_tokens", "seed"];

let messages = [];
/** Aborts the reply that is under way, if one is. */
let running = null;

async function call(path, init = {}) {
  const key = options.key.value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...init, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    $("settings").open = true;
    throw new Error("The server needs an API key. Enter it under Settings.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function showModel() {
  try {
    $("model").textContent = (await (await call("v1/models")).json()).data[0].id;
  } catch (error) {
    $("model").textContent = error.message;
  }
}

function request(conversation) {
  const system = options.system.value.trim() ? [{ role: "system", content: options.system.value }] : [];
  const body = { messages: [...system, ...conversation], stream: true };
  body.stream_options = { include_usage: true, continuous_usage_stats: true };
  for (const name of NUMBERS) if (options[name].value !== "") body[name] = Number(options[name].value);
  if (options.thinking.value) body.chat_template_kwargs = { enable_thinking: options.thinking.value === "on" };
  return JSON.stringify(body);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const events = (pending + value).split("\n\n");
    pending = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

/** One of the model's turns, on the page. */
class Turn {
  content = "";
  reasoning = "";
  tokens = 0;
  ending = "";
  sent = performance.now();
  thoughts = element("div");
  fold = element("details", [element("summary", ["Reasoning"]), this.thoughts], { className: "thoughts", hidden: true });
  body = element("div", [], { className: "text" });
  footer = element("small", ["Waiting for the first token…"]);
  node = element("article", [this.fold, this.body, this.footer], { className: "assistant", ariaBusy: "true" });

  add({ choices: [choice], usage }) {
    this.latest = performance.now();
    this.first ??= this.latest;
    this.content += choice?.delta.content ?? "";
    this.reasoning += choice?.delta.reasoning ?? "";
    this.tokens = usage?.completion_tokens ?? this.tokens;
    if (choice?.finish_reason === "length") this.ending = "cut at the limit";
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  /** Without a reasoning parser the thoughts come inside the content, and the template may have opened them. */
  parts() {
    if (this.reasoning) return [this.reasoning, this.content];
    const [thoughts, ...text] = this.content.replace(/^\s*<think>/, "").split("</think>");
    return text.length || thoughts !== this.content ? [thoughts, text.join("</think>")] : ["", this.content];
  }

  draw() {
    this.frame = null;
    const [thoughts, text] = this.parts();
    const { scrollTop, scrollHeight, clientHeight } = $("turns");
    this.fold.hidden = !thoughts.trim();
    this.thoughts.textContent = thoughts.trim();
    this.body.replaceChildren(...markdown(text));
    const seconds = (this.latest - this.first) / 1000;
    const figures = [
      this.tokens && `${this.tokens} tokens`,
      // Chunks that arrive in one burst say nothing of the rate.
      seconds > 0.2 && `${((this.tokens - 1) / seconds).toFixed(1)} a second`,
      this.first && `first after ${Math.round(this.first - this.sent)} ms`,
      this.ending,
    ];
    this.footer.textContent = figures.filter(Boolean).join(" · ");
    // Follows the reply, unless the reader has scrolled up.
    if (scrollHeight - scrollTop - clientHeight < 60) $("turns").scrollTop = $("turns").scrollHeight;
  }
}

function setRunning(controller) {
  const onButton = [$("send"), $("stop")].includes(document.activeElement);
  running = controller;
  $("send").hidden = Boolean(running);
  $("stop").hidden = !running;
  if (onButton) $("message").focus();
}

async function send() {
  const question = { role: "user", content: $("message").value };
  if (running || !question.content.trim()) return;
  if (!$("options").checkValidity()) {
    $("settings").open = true;
    $("options").reportValidity();
    return;
  }
  const [conversation, turn] = [messages, new Turn()];
  $("message").value = "";
  $("turns").append(element("article", [question.content], { className: "user" }), turn.node);
  $("turns").scrollTop = $("turns").scrollHeight;
  setRunning(new AbortController());
  try {
    const init = { method: "POST", body: request([...conversation, question]), signal: running.signal };
    for await (const chunk of chunks(await call("v1/chat/completions", init))) turn.add(chunk);
  } catch (error) {
    if (error.name === "AbortError") turn.ending = "stopped";
    else turn.node.append(element("p", [error.message], { className: "error", role: "alert" }));
  }
  turn.draw();
  turn.node.ariaBusy = "false";
  setRunning(null);
  if (turn.first) conversation.push(question, { role: "assistant", content: turn.parts()[1].trimStart() });
  // A message that got no reply comes back, to be sent again.
  else if (conversation === messages) $("message").value ||= question.content;
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
$("options").addEventListener("submit", (event) => event.preventDefault());
$("message").addEventListener("keydown", (event) => {
  // An input method uses Enter to pick a word.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) running?.abort();
});
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  $("turns").replaceChildren();
  $("message").focus();
});
options.key.addEventListener("change", showModel);
$("settings").open = matchMedia("(min-width: 48rem)").matches;
showModel();
