// The settings and the API key.

import { byId, setText } from "./dom.js";
import * as store from "./store.js";

const NUMBERS = ["temperature", "top_p", "top_k", "max_tokens", "seed"];

const form = byId("options");
const fields = form.elements;
const keyField = byId("key");
const toggle = byId("toggle-settings");

/** The key as it was last entered whole. One that is half typed is never sent. */
let key = String(store.load("key") ?? "");

export function apiKey() {
  return key;
}

export function systemPrompt() {
  return fields.system.value;
}

/** The fields of a chat request that the user has set. */
export function requestFields() {
  const request = {};
  for (const name of NUMBERS) {
    if (fields[name].value !== "") request[name] = Number(fields[name].value);
  }
  if (fields.thinking.value) request.chat_template_kwargs = { enable_thinking: fields.thinking.value === "on" };
  return request;
}

/** Whether every setting is in range. If one is not, the browser points at it. */
export function validate() {
  if (!form.checkValidity()) setOpen(true);
  return form.reportValidity();
}

/** Says under the key's field what is wrong with it. An empty sentence says that nothing is. */
export function setKeyProblem(sentence) {
  setText(byId("key-problem"), sentence);
  keyField.ariaInvalid = String(sentence !== "");
}

export function focusKey() {
  setOpen(true);
  keyField.focus();
  keyField.select();
  byId("key-problem").scrollIntoView({ block: "nearest" });
}

export function onKeyEntered(listener) {
  keyField.addEventListener("change", listener);
}

/** Only a narrow screen ever hides the settings. */
export function setOpen(open) {
  toggle.ariaExpanded = String(open);
  byId("settings").classList.toggle("open", open);
}

const saved = store.load("settings");
for (const field of fields) field.value = saved?.[field.name] ?? "";
keyField.value = key;

form.addEventListener("input", () => store.save("settings", Object.fromEntries(new FormData(form))));
form.addEventListener("submit", (event) => event.preventDefault());
toggle.addEventListener("click", () => setOpen(toggle.ariaExpanded !== "true"));
keyField.addEventListener("change", () => {
  key = keyField.value.trim();
  store.saveForThisTab("key", key);
});
