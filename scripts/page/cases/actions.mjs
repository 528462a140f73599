// Sending, stopping, regenerating and editing.

import assert from "node:assert/strict";

export const cases = {
  async "a double click on Send, Stop or Regenerate is one action"(stage) {
    const tab = await stage.openScripted();
    await tab.box.fill("Count.");
    const reply = await tab.replyTo(() => tab.button("Send").dblclick());
    reply.say("One,");
    await tab.shows(".text", "One,");

    await tab.box.fill("A draft");
    await tab.button("Stop").dblclick({ delay: 50 });
    await tab.idle();
    await reply.closed;
    assert.equal(await tab.box.inputValue(), "A draft");
    assert.deepEqual(await tab.turns(), ["Count.", "One,"]);

    (await tab.replyTo(() => tab.button("Regenerate").dblclick())).say("Two.").end();
    await tab.idle();
    assert.equal(tab.requests.length, 2);
  },

  async "a double click on Send is one action though the message fails within it"(stage) {
    const tab = await stage.openScripted();
    await tab.box.fill("Count.");
    (await tab.replyTo(() => tab.button("Send").click())).cut();
    await tab.idle();
    await tab.page.mouse.down({ clickCount: 2 });
    await tab.page.mouse.up({ clickCount: 2 });
    assert.equal(await tab.box.inputValue(), "Count.");
  },

  async "a press meant for Stop sends nothing if the reply has just ended"(stage) {
    const tab = await stage.openScripted();
    const reply = await tab.ask("Count.");
    await tab.box.fill("A draft");
    await tab.button("Stop").hover();
    reply.say("One.").end();
    await tab.idle();
    await tab.page.mouse.down();
    await tab.page.mouse.up();
    assert.equal(await tab.box.inputValue(), "A draft");
  },

  async "the keys that confirm or cancel a composition neither send nor stop"(stage) {
    const tab = await stage.openScripted();
    const pressInEachOrder = async (key) => {
      await tab.box.dispatchEvent("compositionstart");
      await tab.box.dispatchEvent("keydown", { key, isComposing: true });
      // This is Safari's order.
      await tab.box.dispatchEvent("compositionend");
      await tab.box.dispatchEvent("keydown", { key, keyCode: 229 });
    };
    await tab.box.fill("你好");
    await pressInEachOrder("Enter");
    assert.deepEqual(await tab.turns(), []);

    const reply = await tab.replyTo(() => tab.box.dispatchEvent("keydown", { key: "Enter", keyCode: 13 }));
    await pressInEachOrder("Escape");
    reply.say("好").end();
    await tab.idle();
    assert.deepEqual(await tab.turns(), ["你好", "好"]);
  },

  async "Regenerate replaces the last answer, unless no new one comes"(stage) {
    const tab = await stage.openScripted();
    const regenerate = () => tab.replyTo(() => tab.button("Regenerate").click());
    await tab.chat("First.", "One.");
    await tab.chat("Second.", "Two.");
    (await regenerate()).say("Deux.").end();
    await tab.idle();
    assert.deepEqual(tab.history(), ["user: First.", "assistant: One.", "user: Second."]);

    (await regenerate()).think("Hm").end("length");
    await tab.idle();
    assert.deepEqual(await tab.turns(), ["First.", "One.", "Second.", "Deux."]);
  },

  async "an edit replaces the last message, and survives a reload and a failure, as does the draft"(stage) {
    const tab = await stage.openScripted();
    await tab.chat("Frist.", "What?");
    await tab.box.fill("A draft");
    await tab.button("Edit").click();
    assert.equal(await tab.box.inputValue(), "Frist.");
    await tab.button("Cancel").click();
    assert.equal(await tab.box.inputValue(), "A draft");

    await tab.button("Edit").click();
    await tab.box.fill("First.");
    await tab.page.reload();
    (await tab.replyTo(() => tab.box.press("Enter"))).cut();
    await tab.idle();
    assert.deepEqual(await tab.turns(), ["Frist.", "What?"]);

    (await tab.replyTo(() => tab.button("Send again").click())).say("One.").end();
    await tab.idle();
    assert.deepEqual(tab.history(), ["user: First."]);
    assert.deepEqual(await tab.turns(), ["First.", "One."]);
    assert.equal(await tab.box.inputValue(), "A draft");
  },

  async "the live view moves, and Esc, Stop or New chat ends the request on the server"(stage) {
    const tab = await stage.open(await stage.server());
    // So many choices keep the server busy for far longer than the case lasts.
    await tab.steer({ ignore_eos: true, n: 256, temperature: 1, max_tokens: 1500 });
    await tab.shows("#rate", /\d/);
    for (const stop of [() => tab.box.press("Escape"), () => tab.button("Stop").click(), () => tab.button("New chat").click()]) {
      await tab.send("Go on.");
      await tab.shows("#queue span", /^[1-9]/);
      await tab.shows("#rate span", /[1-9]/);
      await stop();
      await tab.shows("#queue span", /^0 \/ 0$/);
      await tab.button("New chat").click();
    }
    await tab.shows("#first-token", /\d ms/);
    const heights = await tab.page.locator("#live path:last-child").evaluateAll((lines) => lines.map((line) => line.getBBox().height));
    assert.ok(heights.slice(0, 3).every((height) => height > 0), `a graph is flat: ${heights}`);
  },
};
