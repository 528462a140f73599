// What outlives a reload. Each tab has its own copy in sessionStorage, so that two tabs never disturb each other.
// The latest change also goes to localStorage, where a new tab starts from.

import { byId } from "./dom.js";

/** The names whose latest value the browser refused. */
const unsaved = new Set();

/** Servers behind one proxy share an origin, and must not share a chat or a key. */
function scoped(name) {
  return `jumar:${location.pathname}:${name}`;
}

/** The value that was saved as `name`, or null. */
export function load(name) {
  try {
    const json = sessionStorage.getItem(scoped(name)) ?? localStorage.getItem(scoped(name));
    const value = JSON.parse(json);
    write(name, value, ["sessionStorage"]);
    return value;
  } catch {
    return null;
  }
}

export function save(name, value) {
  write(name, value, ["sessionStorage", "localStorage"]);
}

export function saveForThisTab(name, value) {
  write(name, value, ["sessionStorage"]);
}

// The storages go by name, since merely to mention one throws where it is turned off.
function write(name, value, storages) {
  try {
    const json = JSON.stringify(value);
    for (const storage of storages) window[storage].setItem(scoped(name), json);
    unsaved.delete(name);
  } catch {
    unsaved.add(name);
  }
  byId("unsaved").hidden = unsaved.size === 0;
}
