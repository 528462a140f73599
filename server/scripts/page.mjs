// Tests the page at / in headless Chromium, against a real server. Run it through check-page.
//
//     check-page JUMAR [MODEL SCREENSHOT_FOLDER]
//
// With a model and a folder it takes screenshots instead.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

const { chromium } = createRequire(import.meta.url)("playwright-core");
const [jumar, model = fileURLToPath(new URL("../../tests/fixtures/qwen3", import.meta.url)), folder] = process.argv.slice(2);
const KEY = "a-key";

const REPLY = `Here <b>it</b> is.
# Title
Some **bold**, *slanted* and \`coded\` text, snake_case_name and 2 * 3 * 4.
<img src="https://example.invalid/a.png" onerror="document.title='run'"><script>document.title='run'</script>
[bad](javascript:document.title='run') ![picture](https://example.invalid/b.png)

1. one
   - inner
2. two

| a | b |
|---|---|
| 你好 | ${"wide ".repeat(30)} |

\`\`\`html
<b>${"long".repeat(40)}</b>
\`\`\``;

async function listening(server) {
  const log = [];
  for await (const line of createInterface({ input: server.stderr })) {
    log.push(line);
    const url = /at (http:\S+)/.exec(line)?.[1];
    if (url) return server.stderr.resume(), url;
  }
  throw new Error(`the server did not start:\n${log.join("\n")}`);
}

async function send(page, text) {
  await page.getByLabel("Message", { exact: true }).fill(text);
  await page.keyboard.press("Enter");
  return page.locator("article.assistant").last();
}

async function enterKey(page) {
  await page.getByLabel("API key").fill(KEY);
  await page.keyboard.press("Tab");
}

const settled = (page) => page.locator("article.assistant:last-child[aria-busy=false]").waitFor();
const shows = (page, selector, hasText) => page.locator(selector, { hasText }).first().waitFor();

async function test(page, url) {
  // The fixture has random weights, so each request gets further fields that steer its reply.
  let [steering, sent] = [{}, null];
  await page.route("**/v1/chat/completions", (route) => {
    sent = route.request().postDataJSON();
    return route.continue({ postData: JSON.stringify({ ...sent, ...steering }) });
  });
  const problems = [];
  page.on("pageerror", (error) => problems.push(error.message));
  page.on("request", (request) => request.url().startsWith(url) || problems.push(request.url()));
  page.on("console", (message) => message.text().includes("Content Security Policy") && problems.push(message.text()));
  const step = async (name, body) => {
    await body();
    assert.deepEqual(problems, []);
    console.log(`ok: ${name}`);
  };
  await page.goto(url);

  await step("without the key, the page asks for it and keeps the message", async () => {
    await send(page, "hello");
    await shows(page, "[role=alert]", "API key");
    await settled(page);
    assert.equal(await page.locator("#message").inputValue(), "hello");
    await enterKey(page);
    await shows(page, "#model", "qwen3");
  });

  await step("a reply is Markdown, and markup in it stays text", async () => {
    steering = { structured_outputs: { choice: [REPLY] }, max_tokens: 1500 };
    await page.getByLabel("Temperature").fill("0");
    await page.getByLabel("System prompt").fill("Be brief.");
    const turn = await send(page, "<i>mine</i>");
    await settled(page);
    assert.deepEqual([sent.temperature, sent.messages.map((message) => message.content)], [0, ["Be brief.", "<i>mine</i>"]]);
    const texts = (selector) => turn.locator(selector).allTextContents();
    const found = await Promise.all(["h2", "strong", "em", "p code", "ol ul li", "td:first-child", "a"].map(texts));
    assert.deepEqual(found, [["Title"], ["bold"], ["slanted"], ["coded"], ["inner"], ["你好"], ["picture"]]);
    assert.match(await turn.textContent(), /<script>document\.title.*\n\[bad\]\(javascript:/);
    assert.equal(await page.locator("#turns :is(img, script, b, i)").count(), 0);
    assert.equal(await page.title(), "Jumar");
  });

  await step("thoughts are folded, whether the server parses them or not", async () => {
    const forms = [[{ reasoning: "Hm <b>." }, { content: "Yes." }], [{ content: "<think>Hm <b>.</thi" }, { content: "nk>Yes." }]];
    for (const deltas of forms) {
      const body = `${deltas.map((delta) => `data: ${JSON.stringify({ choices: [{ delta }] })}\n\n`).join("")}data: [DONE]\n\n`;
      await page.route("**/v1/chat/completions", (route) => route.fulfill({ body }), { times: 1 });
      const turn = await send(page, "Well?");
      await settled(page);
      assert.equal(await turn.locator(".text").textContent(), "Yes.");
      assert.equal(await turn.getByText("Hm <b>.").isVisible(), false);
      await turn.getByText("Reasoning").press("Enter");
      assert.equal(await turn.getByText("Hm <b>.").isVisible(), true);
    }
  });

  await step("it fits a phone's width, and follows dark mode", async () => {
    const overflow = (selector) => page.locator(selector).evaluate((node) => node.scrollWidth - node.clientWidth);
    for (const width of [1100, 360]) {
      await page.setViewportSize({ width, height: 700 });
      assert.deepEqual(await Promise.all(["html", "aside", "#turns"].map(overflow)), [0, 0, 0]);
    }
    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await background();
    await page.emulateMedia({ colorScheme: "dark" });
    assert.notEqual(await background(), light);
    await page.setViewportSize({ width: 1100, height: 700 });
  });

  await step("the live view moves, and Esc or Stop ends the request on the server", async () => {
    steering = { ignore_eos: true, n: 256, temperature: 1, max_tokens: 1900 };
    for (const stop of [() => page.keyboard.press("Escape"), () => page.getByRole("button", { name: "Stop" }).click()]) {
      await page.getByRole("button", { name: "New chat" }).click();
      await send(page, "Go on.");
      await shows(page, "#queue", /^[1-9]/);
      await shows(page, "#rate", /[1-9]/);
      await stop();
      await shows(page, "article small", "stopped");
      await shows(page, "#queue", /^0 \/ 0$/);
      assert.equal(sent.messages.length, 2);
    }
    await shows(page, "#first-token", /\d ms/);
  });
}

async function screenshots(page, url) {
  await page.goto(url);
  await enterKey(page);
  await page.getByLabel("Temperature").fill("0");
  await page.getByLabel("Max tokens").fill("150");
  for (const question of ["What is the capital of France?", "Write a short Python function that reverses a string."]) {
    await send(page, question);
    await settled(page);
  }
  await page.screenshot({ path: `${folder}/page.png` });
  await page.emulateMedia({ colorScheme: "dark" });
  await page.getByText("Settings").click();
  await page.setViewportSize({ width: 380, height: 720 });
  await page.screenshot({ path: `${folder}/page-phone.png` });
}

const server = spawn(jumar, ["serve", model, "--port", "0", "--api-key", KEY], { stdio: ["ignore", "ignore", "pipe"] });
let browser;
try {
  const url = await listening(server);
  browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args: ["--disable-gpu", "--disable-quic"] });
  const page = await browser.newPage({ viewport: { width: 1100, height: 700 }, colorScheme: "light" });
  page.setDefaultTimeout(120_000);
  await (folder ? screenshots : test)(page, url);
} finally {
  server.kill("SIGKILL");
  await browser?.close();
}
