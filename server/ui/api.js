// Calls to the server. Whatever goes wrong in one is thrown as a `Problem`.

import { apiKey } from "./settings.js";

const POLL_TIMEOUT_MS = 5000;

/** A failure, whose message is a sentence for the user. That may still be on show once the trouble is over. */
export class Problem extends Error {
  /** @param {"unreachable" | "no-key" | "wrong-key" | "too-long" | "unavailable" | "refused"} kind */
  constructor(kind, sentence, serversWords = "") {
    super(sentence);
    this.kind = kind;
    this.serversWords = serversWords;
  }

  get isAboutKey() {
    return this.kind === "no-key" || this.kind === "wrong-key";
  }
}

/** The text at `path`. */
export async function get(path) {
  const response = await call(path, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
  return response.text().catch(throwUnreachable);
}

/** The chunks of the streamed reply to a chat request. */
export async function* chat(request, signal) {
  const response = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(request), signal });
  for await (const data of events(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw refusal(chunk.error.code, chunk.error.message);
    yield chunk;
  }
  throw new Problem("unreachable", "The connection to the server broke before the reply ended.");
}

/** The data of each server-sent event, until the connection ends or breaks. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) yield line.slice("data:".length).trim();
    }
  }
}

async function call(path, init) {
  const key = apiKey();
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and `fetch` throws on a character that is not one.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;

  const response = await fetch(path, { ...init, headers, cache: "no-store" }).catch(throwUnreachable);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  if (response.status === 401 && key) throw new Problem("wrong-key", "The API key was wrong.");
  if (response.status === 401) throw new Problem("no-key", "The server asked for an API key.");
  throw refusal(response.status, body?.error?.message);
}

function refusal(status, words = "") {
  // Jumar always gives a reason, so this is a proxy with nothing behind it.
  if (status >= 502 && !words) throwUnreachable();
  if (status === 413 || /maximum context length|bytes of text/.test(words)) {
    const advice = "Shorten your message, lower Max tokens if you set it, or start a new chat.";
    return new Problem("too-long", `This is too long for the model. ${advice}`, words);
  }
  if (status === 429) return new Problem("refused", "The server is busy. Try again in a moment.", words);
  if (status === 503) return new Problem("unavailable", "The server has stopped taking requests.", words);
  return new Problem("refused", `The server answered with error ${status}.`, words);
}

function throwUnreachable() {
  throw new Problem("unreachable", "The server could not be reached. Check that it is running.");
}
