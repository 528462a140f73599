// A server that goes away, refuses a key or refuses a message.

import assert from "node:assert/strict";

import { fixture } from "../server.mjs";
import { DESKTOP, fromOtherHost, PHONE } from "../stage.mjs";
import { LONG_TEXT } from "../tab.mjs";

async function checkRestart(stage, server, tab) {
  await tab.steer({ structured_outputs: { choice: ["Hi."] }, temperature: 0 });
  await tab.shows("#model", /qwen3$/);
  await tab.shows("#rate", /\d/);

  await server.kill();
  await tab.shows("#server", "The server could not be reached.");
  await tab.shows("#queue span", "–");
  assert.deepEqual(await tab.page.locator("#live > :not([hidden]) span").allTextContents(), ["–", "–", "–", "–"]);
  await tab.send("Hello.");
  await tab.shows("#notice", "The server could not be reached.");
  await tab.button("Send again").click();
  await tab.idle();
  assert.deepEqual(await tab.turns(), []);

  await stage.server({ model: fixture("qwen3-moe"), port: server.port });
  await tab.shows("#model", /qwen3-moe$/);
  await tab.shows("#queue", "0 / 0");
  await tab.button("Send again").click();
  await tab.idle();
  assert.deepEqual(await tab.turns(), ["Hello.", "Hi."]);
  assert.equal(await tab.page.locator("#notice").textContent(), "");
}

async function assertKeyIsAskedFor(tab, label, advice) {
  await tab.shows("#health", label);
  await tab.shows("#key-problem", advice);
  await tab.page.waitForFunction(() => {
    const field = document.querySelector("#key:focus");
    // The old key is selected, so that typing replaces it.
    return field?.selectionStart === 0;
  });
  await tab.assertInView("#key");
  await tab.assertInView("#key-problem");
}

export const cases = {
  async "a server that is killed and restarted with another model"(stage) {
    const server = await stage.server();
    await checkRestart(stage, server, await stage.open(server));
  },

  async "a server that is restarted behind a proxy"(stage) {
    const server = await stage.server();
    await checkRestart(stage, server, await stage.open(await stage.proxy(server)));
  },

  async "a page whose origin is refused says which flag lets it in"(stage) {
    const server = await stage.server();
    const site = fromOtherHost(await stage.proxy(server, { rewritesHost: true }));
    const tab = await stage.open(site);
    await tab.shows("#no-scripts", "--allowed-origins");

    await server.kill();
    await stage.server({ port: server.port, flags: ["--allowed-origins", new URL(site.url).origin] });
    await tab.page.reload();
    await tab.steer({ structured_outputs: { choice: ["Hi."] }, temperature: 0 });
    await tab.send("Hello.");
    await tab.shows(".text", "Hi.");
    assert.equal(await tab.page.locator("#no-scripts").count(), 0);
  },

  async "a reply that breaks off is kept, and can be asked for again"(stage) {
    const tab = await stage.openScripted();
    const reply = (await tab.ask("Count.")).say("One,");
    await tab.shows(".text", "One,");
    reply.cut();
    await tab.shows("#notice", "broke before the reply ended");
    assert.deepEqual(await tab.turns(), ["Count.", "One,"]);

    (await tab.replyTo(() => tab.button("Send again").click())).say("One, two.").end();
    await tab.idle();
    assert.deepEqual(await tab.turns(), ["Count.", "One, two."]);
  },

  async "a failed message comes back ahead of what was typed since"(stage) {
    const tab = await stage.openScripted();
    const reply = await tab.ask("First.");
    await tab.box.fill("Second.");
    reply.cut();
    await tab.idle();
    assert.equal(await tab.box.inputValue(), "First.\n\nSecond.");
    assert.deepEqual(await tab.turns(), []);
  },

  async "a wrong key is called wrong, and its field is shown and focused"(stage) {
    const server = await stage.server({ flags: ["--api-key", "密钥"] });
    for (const viewport of [DESKTOP, PHONE]) {
      const tab = await stage.open(server, viewport);
      const { keyboard } = tab.page;
      await assertKeyIsAskedFor(tab, "Needs a key", "Enter the server's key");
      await keyboard.insertText("错");
      await keyboard.press("Enter");
      await assertKeyIsAskedFor(tab, "Wrong key", "This key is wrong");

      await tab.send("Hello.");
      await tab.shows("#notice", "The API key was wrong");
      await assertKeyIsAskedFor(tab, "Wrong key", "This key is wrong");
      assert.equal(await tab.box.inputValue(), "Hello.");

      await keyboard.insertText("密钥");
      await keyboard.press("Enter");
      await tab.shows("#health", "Ready");
    }
  },

  async "a message that is too long gets advice, in view"(stage) {
    const tab = await stage.openScripted();
    await tab.chat("Go.", LONG_TEXT);
    const message = "Too long.\n".repeat(400);
    for (const viewport of [DESKTOP, PHONE]) {
      await tab.page.setViewportSize(viewport);
      await tab.send(message);
      await tab.shows("#notice", /Shorten your message.*maximum context length is 2048/);
      await tab.assertInView("#notice");
      await tab.assertInView("#send");
      assert.equal(await tab.box.inputValue(), message);
      assert.equal((await tab.turns()).length, 2);
    }
  },

  async "a setting that is out of range is pointed at, and nothing is sent"(stage) {
    const tab = await stage.openScripted(PHONE);
    await tab.button("Settings").click();
    await tab.page.getByLabel("Top-p").fill("7");
    await tab.button("Settings").click();
    await tab.send("Hello.");
    await tab.page.locator("[name=top_p]:focus").waitFor();
    assert.equal(await tab.box.inputValue(), "Hello.");
  },
};
