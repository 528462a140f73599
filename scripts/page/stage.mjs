// What one case has to itself: a browser profile, and the servers and proxies that it starts.

import { startProxy } from "./proxy.mjs";
import { startServer } from "./server.mjs";
import { Tab } from "./tab.mjs";

/** The browser finds this name on loopback, but treats it as another host. */
export const OTHER_HOST = "jumar.test";
export const DESKTOP = { width: 1100, height: 720 };
export const PHONE = { width: 360, height: 700 };

/** No case waits for time to pass, so this only bounds one that fails. */
const TIMEOUT_MS = 60_000;

/** The same site, as a browser on another host reaches it. */
export function fromOtherHost(site) {
  return { ...site, url: site.url.replace("127.0.0.1", OTHER_HOST) };
}

export class Stage {
  /** Uncaught errors, breaches of the page's policy and requests to other places, none of which may happen. */
  complaints = [];
  #cleanups = [];

  static async create(browser, jumar) {
    const context = await browser.newContext({ viewport: DESKTOP, colorScheme: "light" });
    context.setDefaultTimeout(TIMEOUT_MS);
    return Object.assign(new Stage(), { context, jumar });
  }

  async server(options = {}) {
    const server = await startServer(this.jumar, options);
    this.#cleanups.push(server.kill);
    return server;
  }

  async proxy(server, options) {
    const proxy = await startProxy(server, options);
    this.#cleanups.push(proxy.close);
    return proxy;
  }

  /** A new tab with the page of `site`, which is a server or a proxy. */
  async open(site, viewport = DESKTOP) {
    const page = await this.context.newPage();
    await page.setViewportSize(viewport);
    page.on("pageerror", (error) => this.complaints.push(error.stack));
    page.on("request", (request) => {
      if (!request.url().startsWith(site.url)) this.complaints.push(request.url());
    });
    page.on("console", (message) => {
      if (message.text().includes("Content Security Policy")) this.complaints.push(message.text());
    });
    const tab = new Tab(page, site);
    await page.goto(site.url);
    return tab;
  }

  /** A tab whose replies the case can write. */
  async openScripted(viewport) {
    return this.open(await this.proxy(await this.server()), viewport);
  }

  async close() {
    await this.context.close();
    for (const cleanup of this.#cleanups) await cleanup();
  }
}
