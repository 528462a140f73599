// Takes the README's picture, page.png, and the same chat in dark mode and on a phone.

import { DESKTOP, PHONE } from "./stage.mjs";

const QUESTIONS = ["What is the capital of France?", "Write a short Python function that reverses a string."];
const GRAPH_SPAN_MS = 60_000;

export async function takeScreenshots(stage, model, folder) {
  const tab = await stage.open(await stage.server({ model }));
  const { page } = tab;
  await page.getByLabel("Temperature").fill("0");
  await page.getByLabel("Max tokens").fill("150");
  await tab.shows("#rate", /\d/);
  await fillGraphs(tab);
  for (const question of QUESTIONS) {
    await tab.send(question);
    await tab.idle();
  }
  await page.mouse.move(0, 0);

  for (const [size, viewport] of [["page", DESKTOP], ["phone", PHONE]]) {
    await page.setViewportSize(viewport);
    for (const [suffix, colorScheme] of [["", "light"], ["-dark", "dark"]]) {
      await page.emulateMedia({ colorScheme });
      await page.screenshot({ path: `${folder}/${size}${suffix}.png` });
    }
  }
}

/** Chats, with pauses, for as long as the graphs reach back. */
async function fillGraphs(tab) {
  const end = Date.now() + GRAPH_SPAN_MS;
  while (Date.now() < end) {
    await tab.send("Tell me a story.");
    await tab.idle();
    await tab.button("New chat").click();
    await tab.page.waitForTimeout(5000);
  }
}
