// The page's entry: what sending, stopping, regenerating, editing and clearing do.

import * as attachments from "./attachments.js";
import * as composer from "./composer.js";
import * as conversation from "./conversation.js";
import { byId } from "./dom.js";
import * as notice from "./notice.js";
import * as scroll from "./scroll.js";
import * as settings from "./settings.js";
import * as status from "./status.js";
import * as transcript from "./transcript.js";

const SAVE_EVERY_MS = 1000;

let exchanges = conversation.load();
/** The controller that stops the reply under way, if one is. */
let running = null;
/** Settles once the latest message has its reply, or is back in the composer. */
let settled = Promise.resolve();

function send() {
  if (attachments.reading) {
    attachments.reading.then(send);
    return;
  }
  if (composer.isEmpty() || !canAsk()) return;
  const replacing = composer.isEditing();
  const message = composer.take();
  const takeBack = () => (replacing ? composer.edit(message) : composer.giveBack(message));
  settled = ask(message, { replacing, takeBack, retry: send });
}

function regenerate() {
  if (!canAsk()) return;
  settled = ask(exchanges.at(-1), { replacing: true, retry: regenerate });
}

function canAsk() {
  return !running && settings.validate();
}

/**
 * Asks the model, after the last exchange or in its place. If that yields nothing worth keeping, the conversation is
 * put back as it was, `takeBack` is called, and the user is offered `retry`.
 */
async function ask(message, { replacing, takeBack, retry }) {
  const before = exchanges;
  const exchange = conversation.newExchange(message);
  const replaced = replacing ? before.at(-1) : null;

  running = new AbortController();
  notice.clear();
  settings.setOpen(false);
  setExchanges([...before.filter((other) => other !== replaced), exchange]);
  scroll.follow();

  const problem = await receiveReply();
  running = null;
  const kept = isWorthKeeping(exchange, replaced);
  setExchanges(kept ? exchanges : before);
  if (!kept) takeBack?.();

  const action = { label: "Send again", run: kept ? regenerate : retry };
  if (problem) report(problem, action);
  else if (!conversation.hasAnswer(exchange)) explainSilence(exchange.ending, action);
}

/** Draws and saves the last exchange as its reply arrives. Returns what went wrong, if anything did. */
async function receiveReply() {
  const saving = setInterval(() => conversation.save(exchanges), SAVE_EVERY_MS);
  try {
    await conversation.fetchReply(exchanges, running.signal, transcript.drawLastSoon);
    return null;
  } catch (problem) {
    return problem;
  } finally {
    clearInterval(saving);
  }
}

/** Thoughts alone are kept, but not at the price of an answer. */
function isWorthKeeping(exchange, replaced) {
  if (conversation.hasAnswer(exchange)) return true;
  return conversation.hasThoughts(exchange) && !(replaced && conversation.hasAnswer(replaced));
}

function report(problem, sendAgain) {
  // The same message would only be too long again.
  const action = problem.kind === "too-long" ? null : sendAgain;
  notice.show(problem.message, { bad: true, smallPrint: problem.serversWords, action });
  if (problem.isAboutKey) status.askForKey(problem);
}

function explainSilence(ending, action) {
  if (ending === "length") {
    const advice = "Raise Max tokens, turn Thinking off, or start a new chat.";
    notice.show(`The model ran out of tokens before it began its answer. ${advice}`, { action });
  } else if (ending === "whole") {
    notice.show("The model gave no answer.", { action });
  }
}

function stop() {
  running?.abort();
}

async function newChat() {
  stop();
  await settled;
  // There is no message left to edit, so the edit becomes part of the draft.
  if (composer.isEditing()) composer.giveBack(composer.take());
  composer.focus();
  if (exchanges.length === 0) return;

  const cleared = exchanges;
  const undo = () => {
    notice.clear();
    setExchanges(cleared);
    scroll.follow();
  };
  setExchanges([]);
  notice.show("The chat was cleared.", { action: { label: "Undo", run: undo } });
}

function setExchanges(list) {
  exchanges = list;
  conversation.save(exchanges);
  draw();
}

function draw() {
  const busy = running !== null;
  const onEdit = () => composer.edit(exchanges.at(-1));
  transcript.show(exchanges, { busy, onEdit, onRegenerate: regenerate });
  composer.setBusy(busy);
}

/** A double click is one action, whichever button is under the pointer by its second half. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}

byId("no-scripts").remove();
composer.listen({ onSend: send, onStop: stop });
byId("clear").addEventListener("click", newChat);
document.addEventListener("click", ignoreSecondClick, { capture: true });
window.addEventListener("pagehide", () => {
  if (running) conversation.save(exchanges);
});
draw();
status.watch();
