// The box that messages are written in, and its buttons. A message is a `question` with its `pictures`.

import * as attachments from "./attachments.js";
import { byId } from "./dom.js";
import * as store from "./store.js";

/** The key code of a press that an input method has taken. */
const INPUT_METHOD = 229;

const box = byId("message");

/** While the last message is being edited, the draft that was in the box before. Otherwise null. */
let setAside = null;

export function isEmpty() {
  return box.value.trim() === "" && attachments.isEmpty();
}

export function isEditing() {
  return setAside !== null;
}

/** Takes the message out of the box, and ends an edit. */
export function take() {
  const question = box.value;
  show(setAside ?? "", null);
  return { question, pictures: attachments.take() };
}

/** Puts a message back, ahead of whatever has been typed since. */
export function giveBack({ question, pictures }) {
  show([question, box.value].filter((text) => text.trim() !== "").join("\n\n"), setAside);
  attachments.giveBack(pictures);
}

export function edit({ question, pictures }) {
  if (!isEditing()) {
    show(question, box.value);
    attachments.edit(pictures);
  }
  focus();
}

export function focus() {
  box.focus();
}

export function setBusy(busy) {
  const pressed = document.activeElement;
  byId("send").disabled = busy;
  byId("stop").hidden = !busy;
  if (pressed === byId("send") || pressed === byId("stop")) focus();
}

export function listen({ onSend, onStop }) {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    onSend();
  });
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || isForInputMethod(event)) return;
    event.preventDefault();
    if (!event.repeat) onSend();
  });
  byId("stop").addEventListener("click", onStop);
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !isForInputMethod(event)) onStop();
  });
}

/** Safari ends a composition before it reports the key that did so, and then only the key code tells. */
function isForInputMethod(event) {
  return event.isComposing || event.keyCode === INPUT_METHOD;
}

function show(text, draftSetAside) {
  restore(text, draftSetAside);
  save();
}

function restore(text, draftSetAside) {
  box.value = text;
  setAside = draftSetAside;
  byId("hint").hidden = isEditing();
  byId("editing").hidden = !isEditing();
  byId("cancel-edit").hidden = !isEditing();
}

function save() {
  store.save("draft", { text: box.value, setAside });
}

const saved = store.load("draft");
// What was typed while the scripts were loading stays.
restore((saved?.text ?? "") + box.value, saved?.setAside ?? null);

box.addEventListener("input", save);
byId("cancel-edit").addEventListener("click", () => {
  take();
  focus();
});
