// What a user does and sees in one tab.

import assert from "node:assert/strict";

const CHAT = "**/v1/chat/completions";

export class Tab {
  /** The body of each chat request that the page has made. */
  requests = [];

  constructor(page, site) {
    this.page = page;
    this.site = site;
    this.box = page.getByLabel("Message", { exact: true });
    this.reply = page.locator("article.assistant").last();
    page.on("request", (request) => {
      if (request.method() === "POST") this.requests.push(request.postDataJSON());
    });
  }

  button(name) {
    return this.page.getByRole("button", { name, exact: true });
  }

  async send(text) {
    await this.box.fill(text);
    await this.box.press("Enter");
  }

  /** Does `action`, and returns the reply to the request that it causes, for the case to write. */
  async replyTo(action) {
    const [reply] = await Promise.all([this.site.nextReply(), this.page.waitForRequest(CHAT), action()]);
    return reply;
  }

  ask(question) {
    return this.replyTo(() => this.send(question));
  }

  /** A whole exchange, with a scripted reply. */
  async chat(question, answer) {
    (await this.ask(question)).say(answer).end();
    await this.idle();
  }

  /** Adds `fields` to the chat requests. The fixtures have random weights, so a real reply has to be steered. */
  steer(fields) {
    return this.page.route(CHAT, (route) => {
      return route.continue({ postData: JSON.stringify({ ...route.request().postDataJSON(), ...fields }) });
    });
  }

  idle() {
    return this.page.locator("#send:enabled").waitFor();
  }

  shows(selector, hasText) {
    return this.page.locator(selector, { hasText }).first().waitFor();
  }

  /** Lets the page draw, and act on what it drew. */
  async nextFrames() {
    for (let frame = 0; frame < 3; frame++) await this.page.evaluate(() => new Promise(requestAnimationFrame));
  }

  /** The questions and answers on the page, in order. */
  turns() {
    return this.page.locator(".user p, .assistant .text").allTextContents();
  }

  /** The messages of the latest request, each as `role: content`. */
  history() {
    return this.requests.at(-1).messages.map(({ role, content }) => `${role}: ${content}`);
  }

  /** Asserts that all of an element is on the screen, with nothing over it. */
  async assertInView(selector) {
    const isInView = (node) => {
      const { left, right, top, bottom } = node.getBoundingClientRect();
      return [top + 1, bottom - 1].every((y) => node.contains(document.elementFromPoint((left + right) / 2, y)));
    };
    assert.ok(await this.page.locator(selector).evaluate(isInView), `${selector} is out of view`);
  }
}

/** Enough paragraphs to fill the screen several times. */
export const LONG_TEXT = "A paragraph.\n\n".repeat(80);
