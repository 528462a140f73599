// Draws the conversation. A turn's nodes are made once, and then only grow.

import { thumbnail } from "./attachments.js";
import { copyButton } from "./clipboard.js";
import { hasAnswer, hasThoughts } from "./conversation.js";
import { button, byId, element, setText } from "./dom.js";
import { GrowingMarkdown } from "./markdown.js";

const ENDINGS = { length: "cut at the token limit", stopped: "stopped", interrupted: "interrupted" };

/** One for each exchange on the page, in order. */
const views = [];
let pendingFrame = null;

/** Shows `exchanges`. While `busy`, the last one's reply is arriving. */
export function show(exchanges, { busy, onEdit, onRegenerate }) {
  while (views.length > 0 && views.at(-1).exchange !== exchanges[views.length - 1]) views.pop().node.remove();
  for (const exchange of exchanges.slice(views.length)) {
    const view = new ExchangeView(exchange, { onEdit, onRegenerate });
    views.push(view);
    byId("turns").append(view.node);
  }
  for (const view of views) {
    const isLast = view === views.at(-1);
    view.setState({ busy: isLast && busy, changeable: isLast && !busy });
  }
}

/** Draws what the last reply has gained, at most once a frame. */
export function drawLastSoon() {
  pendingFrame ??= requestAnimationFrame(() => {
    pendingFrame = null;
    views.at(-1)?.draw();
  });
}

class ExchangeView {
  busy = false;
  summary = element("summary");
  thoughts = element("div");
  fold = element("details", [this.summary, this.thoughts], { className: "thoughts" });
  answer = new GrowingMarkdown();
  figures = element("small");

  constructor(exchange, { onEdit, onRegenerate }) {
    this.exchange = exchange;
    this.edit = button("Edit", onEdit, { className: "quiet" });
    this.copy = copyButton("Copy reply", () => exchange.answer.replace(/^\n+/, ""));
    this.regenerate = button("Regenerate", onRegenerate, { className: "quiet" });

    const question = element("article", [this.edit, element("p", [exchange.question])], { className: "user" });
    const footer = element("footer", [this.copy, this.regenerate, this.figures]);
    this.reply = element("article", [this.fold, this.answer.node, footer], { className: "assistant" });
    this.node = element("div", [question, this.reply]);
    if (exchange.pictures.length > 0) {
      question.before(element("div", exchange.pictures.map(thumbnail), { className: "user pictures" }));
    }
  }

  setState({ busy, changeable }) {
    this.busy = busy;
    this.reply.ariaBusy = String(busy);
    this.edit.hidden = !changeable;
    this.regenerate.hidden = !changeable;
    this.draw();
  }

  draw() {
    const { exchange } = this;
    this.fold.hidden = !hasThoughts(exchange);
    setText(this.summary, this.busy && !hasAnswer(exchange) ? "Reasoning…" : "Reasoning");
    setText(this.thoughts, exchange.reasoning.trim());
    this.answer.show(exchange.answer);
    this.copy.hidden = !hasAnswer(exchange);
    setText(this.figures, describe(exchange, this.busy));
  }
}

function describe(exchange, busy) {
  const { tokens, tokensPerSecond, firstTokenMs } = exchange;
  const parts = [];
  if (tokens) parts.push(tokens === 1 ? "1 token" : `${tokens} tokens`);
  if (tokensPerSecond) parts.push(`${tokensPerSecond.toFixed(1)} a second`);
  if (firstTokenMs) parts.push(`first after ${Math.round(firstTokenMs)} ms`);
  if (busy) return parts.join(" · ") || "Waiting for the first token…";

  if (exchange.ending in ENDINGS) parts.push(ENDINGS[exchange.ending]);
  if (!hasAnswer(exchange)) parts.push("no answer");
  return parts.join(" · ");
}
