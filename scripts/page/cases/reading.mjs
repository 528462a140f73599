// Copying, and reading a reply while it streams.

import assert from "node:assert/strict";

import { fromOtherHost, OTHER_HOST } from "../stage.mjs";
import { LONG_TEXT } from "../tab.mjs";

const CODE = 'if a < b:\n\tprint("你好")';
const MARKDOWN = `1. See [this](https://a.invalid/b).\n2. Run:\n\n\`\`\`python\n${CODE}\n\`\`\``;

async function checkCopying(tab) {
  // The block is first drawn half written, so its button must not remember that.
  const reply = (await tab.ask("How?")).say(MARKDOWN.slice(0, -10));
  await tab.shows("pre", "if a");
  reply.say(MARKDOWN.slice(-10)).end();
  await tab.idle();

  for (const [title, expected] of [["Copy reply", MARKDOWN], ["Copy code", CODE]]) {
    await tab.page.getByTitle(title).click();
    await tab.shows(`[title="${title}"]`, "Copied");
    await tab.box.fill("");
    await tab.box.press("ControlOrMeta+V");
    assert.equal(await tab.box.inputValue(), expected);
  }
}

/** Adds a screenful and more to a reply, and waits until the page has dealt with it. */
async function grow(tab, reply, lastWord) {
  reply.say(`${LONG_TEXT}${lastWord}\n\n`);
  await tab.shows(".text p", lastWord);
  await tab.nextFrames();
}

export const cases = {
  async "buttons copy a reply's Markdown and a block's code"(stage) {
    await checkCopying(await stage.openScripted());
  },

  async "copying works over plain HTTP from another host"(stage) {
    const proxy = await stage.proxy(await stage.server({ flags: ["--allowed-hosts", OTHER_HOST] }));
    const tab = await stage.open(fromOtherHost(proxy));
    assert.equal(await tab.page.evaluate(() => isSecureContext), false);
    await checkCopying(tab);
  },

  async "a selection outlasts the growth of its paragraph and of the reply"(stage) {
    const tab = await stage.openScripted();
    const reply = (await tab.ask("Go.")).say("Select this and **bo");
    await tab.shows(".text", "Select");
    await tab.reply.locator(".text p").dblclick({ position: { x: 10, y: 10 } });
    reply.say("ld** text.\n\n");
    await grow(tab, reply, "Last");
    reply.end();
    await tab.idle();
    assert.equal(await tab.page.evaluate(() => getSelection().toString().trim()), "Select");
  },

  async "a link can be clicked while the reply grows under the pointer"(stage) {
    const tab = await stage.openScripted();
    const { mouse } = tab.page;
    const target = `${tab.site.url}version`;
    const reply = (await tab.ask("Go.")).say(`See [the version](${target}) and`);
    await tab.reply.getByRole("link").hover();
    await mouse.down();
    await grow(tab, reply, "Last");
    const [opened] = await Promise.all([stage.context.waitForEvent("page"), mouse.up()]);
    await opened.waitForURL(target);
  },

  async "the view follows a reply until the reader scrolls up, however little"(stage) {
    const tab = await stage.openScripted();
    const scroller = tab.page.locator("#scroller");
    const top = () => scroller.evaluate((node) => node.scrollTop);
    const reply = await tab.ask("Go.");
    await grow(tab, reply, "First");
    await tab.assertInView(".assistant footer");

    await scroller.evaluate((node) => node.scrollBy(0, -10));
    await tab.nextFrames();
    const chosen = await top();
    await grow(tab, reply, "Second");
    assert.equal(await top(), chosen);

    await tab.button("Go to the end").click();
    await grow(tab, reply, "Third");
    await tab.assertInView(".assistant footer");
  },
};
