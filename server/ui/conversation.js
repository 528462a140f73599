// The conversation as data: a list of exchanges, each a question with its pictures and the model's reply to it.
// The server alone tells thoughts from the answer. Nothing here looks inside either.

import * as api from "./api.js";
import * as attachments from "./attachments.js";
import * as settings from "./settings.js";
import * as store from "./store.js";

/** Chunks that arrive in one burst say nothing of the rate. */
const SHORTEST_TIMED_SECONDS = 0.2;

export function newExchange({ question, pictures }) {
  return {
    question,
    pictures,
    reasoning: "",
    answer: "",
    tokens: 0,
    tokensPerSecond: null,
    firstTokenMs: null,
    /** "whole", "length" or "stopped" once the reply ends. A reload or a failure leaves it as it starts. */
    ending: "interrupted",
  };
}

export function hasAnswer(exchange) {
  return exchange.answer.trim() !== "";
}

export function hasThoughts(exchange) {
  return exchange.reasoning.trim() !== "";
}

export function load() {
  const saved = store.load("chat");
  const isExchange = (item) => [item?.question, item?.reasoning, item?.answer].every((text) => typeof text === "string");
  const withPictures = (exchange) => ({ ...exchange, pictures: attachments.among(exchange.pictures) });
  return Array.isArray(saved) ? saved.filter(isExchange).map(withPictures) : [];
}

export function save(exchanges) {
  store.save("chat", exchanges);
}

/** Streams the model's reply into the last of `exchanges`, and calls `onGrowth` after each chunk. */
export async function fetchReply(exchanges, signal, onGrowth) {
  const exchange = exchanges.at(-1);
  const sentAt = performance.now();
  let ending = "whole";
  try {
    for await (const chunk of api.chat(request(exchanges), signal)) {
      const [choice] = chunk.choices;
      exchange.reasoning += choice?.delta.reasoning ?? "";
      exchange.answer += choice?.delta.content ?? "";
      if (choice?.finish_reason === "length") ending = "length";
      countTokens(exchange, chunk.usage?.completion_tokens, performance.now() - sentAt);
      onGrowth();
    }
  } catch (error) {
    if (!signal.aborted) throw error;
    ending = "stopped";
  }
  exchange.ending = ending;
}

function countTokens(exchange, tokens, elapsedMs) {
  if (!tokens) return;
  exchange.tokens = tokens;
  exchange.firstTokenMs ??= elapsedMs;
  const seconds = (elapsedMs - exchange.firstTokenMs) / 1000;
  if (seconds > SHORTEST_TIMED_SECONDS) exchange.tokensPerSecond = (tokens - 1) / seconds;
}

function request(exchanges) {
  return {
    ...settings.requestFields(),
    messages: messages(exchanges),
    separate_reasoning: true,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

function messages(exchanges) {
  const list = [];
  if (settings.systemPrompt().trim()) list.push({ role: "system", content: settings.systemPrompt() });
  let unanswered = [];
  for (const exchange of exchanges) {
    // A question that got no answer joins the next one, as some templates insist that the roles alternate.
    unanswered.push(exchange);
    if (!hasAnswer(exchange)) continue;
    list.push(userMessage(unanswered));
    unanswered = [];
    // Without `reasoning`, even an empty one, Qwen3's template cuts the answer at a `</think>` in it.
    list.push({ role: "assistant", content: exchange.answer, reasoning: exchange.reasoning });
  }
  return [...list, userMessage(unanswered)];
}

function userMessage(exchanges) {
  const text = exchanges.map(({ question }) => question).join("\n\n");
  const urls = exchanges.flatMap(({ pictures }) => pictures);
  const pictures = urls.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: pictures.length > 0 ? [...pictures, { type: "text", text }] : text };
}
