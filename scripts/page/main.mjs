// Tests the page at / in headless Chromium. Run it through check-page, which says how.

import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { setTimeout as sleep } from "node:timers/promises";
import { parseArgs } from "node:util";

import * as actions from "./cases/actions.mjs";
import * as failures from "./cases/failures.mjs";
import * as keeping from "./cases/keeping.mjs";
import * as pictures from "./cases/pictures.mjs";
import * as reading from "./cases/reading.mjs";
import * as rendering from "./cases/rendering.mjs";
import * as thoughts from "./cases/thoughts.mjs";
import { takeScreenshots } from "./screenshots.mjs";
import { OTHER_HOST, Stage } from "./stage.mjs";

const { chromium } = createRequire(import.meta.url)("playwright-core");

const BROWSER_FLAGS = [
  "--disable-gpu",
  "--disable-quic",
  "--no-first-run",
  "--disable-background-networking",
  "--disable-component-update",
  "--disable-sync",
  `--host-resolver-rules=MAP ${OTHER_HOST} 127.0.0.1`,
];

/** The browser bounds its own waits, but not one for a server or a proxy. */
const CASE_DEADLINE_MS = 300_000;

const { positionals, values } = parseArgs({ allowPositionals: true, options: { only: { type: "string" } } });
const [jumar, model, folder] = positionals;

/** Runs `body` on a stage of its own, and clears up after it. */
async function perform(browser, body) {
  const stage = await Stage.create(browser, jumar);
  try {
    await body(stage);
    assert.deepEqual(stage.complaints, []);
  } finally {
    await stage.close();
  }
}

async function failAtDeadline() {
  await sleep(CASE_DEADLINE_MS, null, { ref: false });
  assert.fail("the case hangs");
}

async function runCases(browser) {
  const files = [keeping, thoughts, rendering, reading, failures, actions, pictures];
  const all = files.flatMap((file) => Object.entries(file.cases));
  const chosen = all.filter(([name]) => name.includes(values.only ?? ""));
  assert.notEqual(chosen.length, 0, `no case has "${values.only}" in its name`);
  for (const [name, body] of chosen) {
    try {
      await perform(browser, (stage) => Promise.race([body(stage), failAtDeadline()]));
      console.log(`ok: ${name}`);
    } catch (error) {
      console.log(`FAILED: ${name}\n${error.stack}`);
      process.exitCode = 1;
    }
  }
}

const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: BROWSER_FLAGS });
try {
  if (folder) await perform(browser, (stage) => takeScreenshots(stage, model, folder));
  else await runCases(browser);
} finally {
  await browser.close();
}
