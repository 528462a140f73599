// What the page keeps, and where.

import assert from "node:assert/strict";

export const cases = {
  async "a reload keeps the chat, the settings and the draft, and New chat clears only the chat"(stage) {
    const tab = await stage.openScripted();
    const { page } = tab;
    await page.getByLabel("System prompt").fill("Be brief.");
    await page.getByLabel("Temperature").fill("0");
    await page.getByLabel("Thinking").selectOption("off");
    (await tab.ask("你好")).think("Hm.").say("Hello.").end();
    await tab.idle();
    await tab.box.fill("A draft\nof two lines");

    await page.reload();
    assert.deepEqual(await tab.turns(), ["你好", "Hello."]);
    assert.equal(await page.locator(".thoughts div").textContent(), "Hm.");
    (await tab.replyTo(() => tab.box.press("Enter"))).say("Good.").end();
    await tab.idle();
    assert.deepEqual(tab.history(), ["system: Be brief.", "user: 你好", "assistant: Hello.", "user: A draft\nof two lines"]);
    assert.equal(tab.requests.at(-1).temperature, 0);
    assert.deepEqual(tab.requests.at(-1).chat_template_kwargs, { enable_thinking: false });

    await tab.box.fill("Another draft");
    await tab.button("New chat").click();
    await tab.button("Undo").click();
    assert.equal((await tab.turns()).length, 4);
    await tab.button("New chat").click();
    await page.reload();
    assert.deepEqual(await tab.turns(), []);
    assert.equal(await tab.box.inputValue(), "Another draft");
    assert.equal(await page.getByLabel("Temperature").inputValue(), "0");
  },

  async "a reload in mid-reply keeps what had arrived"(stage) {
    const tab = await stage.openScripted();
    (await tab.ask("Count.")).say("One, two");
    await tab.shows(".text", "One, two");
    await tab.page.reload();
    assert.deepEqual(await tab.turns(), ["Count.", "One, two"]);
    await tab.shows(".assistant footer", "interrupted");
  },

  async "the key lasts for the tab, while the chat passes to a new one"(stage) {
    const proxy = await stage.proxy(await stage.server({ flags: ["--api-key", "the-secret"] }));
    const tab = await stage.open(proxy);
    await tab.shows("#health", "Needs a key");
    await tab.page.getByLabel("API key").fill("the-secret");
    await tab.page.keyboard.press("Enter");
    await tab.chat("Hello.", "Hi.");
    await tab.page.reload();
    await tab.shows("#health", "Ready");
    assert.doesNotMatch(await tab.page.evaluate(() => JSON.stringify(localStorage) + document.cookie), /the-secret/);

    const next = await stage.open(proxy);
    await next.shows("#health", "Needs a key");
    assert.deepEqual(await next.turns(), ["Hello.", "Hi."]);
  },

  async "two tabs, or two servers behind one proxy, do not disturb each other"(stage) {
    const first = await stage.openScripted();
    await first.chat("First.", "One.");
    const elsewhere = await stage.open({ url: new URL("/other/", first.site.url).href });
    assert.deepEqual(await elsewhere.turns(), []);

    const second = await stage.open(first.site);
    await second.button("New chat").click();
    await second.chat("Second.", "Two.");
    await first.page.reload();
    assert.deepEqual(await first.turns(), ["First.", "One."]);
  },

  async "storage that is full or damaged does not stop the chat, and a full one is reported"(stage) {
    const tab = await stage.openScripted();
    const { page } = tab;
    await page.evaluate(() => {
      for (const name of Object.keys(sessionStorage)) sessionStorage[name] = name.endsWith("chat") ? "[7]" : "{";
    });
    await page.reload();
    await tab.chat("Hello.", "Hi.");
    assert.equal(await page.locator("#unsaved").isVisible(), false);

    await page.evaluate(() => {
      let filler = "";
      for (let size = 1 << 23; size >= 1; size /= 2) {
        try {
          localStorage.filler = filler + "x".repeat(size);
          filler = localStorage.filler;
        } catch {
          // A smaller piece may still fit.
        }
      }
    });
    await tab.chat("More.", "Yes.");
    await tab.assertInView("#unsaved");
    assert.deepEqual(await tab.turns(), ["Hello.", "Hi.", "More.", "Yes."]);
  },
};
