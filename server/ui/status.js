// Asks the server once a second how it is, which model it serves and what its figures are.

import * as api from "./api.js";
import { setModelSees } from "./attachments.js";
import { byId, setText } from "./dom.js";
import * as live from "./live.js";
import * as settings from "./settings.js";

const POLL_EVERY_MS = 1000;
const KEY_ADVICE = { "no-key": "Enter the server's key.", "wrong-key": "This key is wrong. Enter it again." };
const LABELS = {
  unreachable: "Unreachable",
  "no-key": "Needs a key",
  "wrong-key": "Wrong key",
  unavailable: "Stopped",
};

export function watch() {
  settings.onKeyEntered(checkKey);
  checkKey();
  poll();
}

/** Shows what is wrong with the key, and takes the user to its field. */
export function askForKey(problem) {
  show({ problem });
  settings.focusKey();
}

// Unlike a poll this follows something that the user did, so it may move the focus, unless they are typing by then.
async function checkKey() {
  let typing = false;
  document.addEventListener("input", () => (typing = true), { once: true });
  const problem = await refresh();
  if (problem?.isAboutKey && !typing) askForKey(problem);
}

async function poll() {
  if (!document.hidden) {
    const metrics = api.get("metrics").catch(() => "");
    await Promise.all([refresh(), metrics.then(live.update)]);
  }
  setTimeout(poll, POLL_EVERY_MS);
}

/** Shows the server's state, and returns its problem if it has one. */
async function refresh() {
  const key = settings.apiKey();
  const state = await readState();
  // The verdict on an earlier key says nothing of this one.
  if (key !== settings.apiKey()) return null;
  show(state);
  return state.problem;
}

async function readState() {
  const health = api.get("health").catch((problem) => problem);
  try {
    // The name is read every time, since a restart can fall between two polls.
    const models = JSON.parse(await api.get("v1/models"));
    // A proxy may pass on nothing but the API, so only the server's own word counts against its health.
    if ((await health).kind === "unavailable") return { problem: await health };
    const [{ id, input_modalities }] = models.data;
    return { model: id, sees: input_modalities?.includes("image") ?? false };
  } catch (problem) {
    return { problem };
  }
}

function show({ model, sees, problem }) {
  if (!problem) setModelSees(sees);
  setText(byId("health"), problem ? (LABELS[problem.kind] ?? "Error") : "Ready");
  byId("health").className = problem ? "down" : "up";
  setText(byId("model"), problem?.message ?? model);
  settings.setKeyProblem(KEY_ADVICE[problem?.kind] ?? "");
}
