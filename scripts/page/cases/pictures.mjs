// Attaching, pasting and dropping pictures.

import assert from "node:assert/strict";

import { fixture } from "../server.mjs";

const SEEING = { model: fixture("vision/qwen3.5"), flags: ["--tokenizer", fixture("pictures")] };

/** A PNG of one colour, as a `data:` URL. */
function paint(tab, color, [width, height] = [64, 48]) {
  const draw = ({ color, width, height }) => {
    const canvas = Object.assign(document.createElement("canvas"), { width, height });
    Object.assign(canvas.getContext("2d"), { fillStyle: color }).fillRect(0, 0, width, height);
    return canvas.toDataURL();
  };
  return tab.page.evaluate(draw, { color, width, height });
}

async function choose(tab, url, name = "picture.png") {
  const [chooser] = await Promise.all([tab.page.waitForEvent("filechooser"), tab.button("Attach").click()]);
  await chooser.setFiles({ name, mimeType: "image/png", buffer: Buffer.from(url.split(",")[1], "base64") });
}

/** Gives the page a file by a "paste" or a "drop". */
function hand(tab, how, url) {
  const dispatch = (box, { how, url }) => {
    const bytes = Uint8Array.from(atob(url.split(",")[1]), (character) => character.charCodeAt(0));
    const data = new DataTransfer();
    data.items.add(new File([bytes], "picture.png", { type: "image/png" }));
    const init = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    box.dispatchEvent(how === "paste" ? new ClipboardEvent(how, init) : new DragEvent(how, init));
  };
  return tab.box.evaluate(dispatch, { how, url });
}

function sources(tab, selector) {
  return tab.page.locator(`${selector} img`).evaluateAll((images) => images.map((image) => image.src));
}

function parts(urls, text) {
  return [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
}

export const cases = {
  async "pictures that are attached, pasted and dropped reach the model, and stay with the chat"(stage) {
    const server = await stage.server(SEEING);
    const tab = await stage.open(server);
    await tab.steer({ max_tokens: 3, min_tokens: 3, allowed_token_ids: [70] });
    const [red, green, blue] = await Promise.all(["red", "green", "blue"].map((color) => paint(tab, color)));
    await choose(tab, red);
    await tab.button("Remove picture 1").waitFor();
    await hand(tab, "paste", green);
    await hand(tab, "drop", blue);
    await tab.button("Remove picture 3").waitFor();
    await tab.button("Remove picture 2").click();

    await tab.page.reload();
    await tab.send("Compare them.");
    await tab.shows(".assistant footer", "3 tokens");
    await tab.idle();
    assert.deepEqual(tab.requests.at(-1).messages[0].content, parts([red, blue], "Compare them."));
    assert.deepEqual(await sources(tab, "#attached"), []);

    await tab.page.reload();
    assert.deepEqual(await sources(tab, ".user"), [red, blue]);
    await Promise.all([tab.page.waitForResponse("**/v1/chat/completions"), tab.send("And again.")]);
    await tab.idle();
    assert.deepEqual(tab.requests.at(-1).messages[0].content, parts([red, blue], "Compare them."));
    const metrics = await (await fetch(`${server.url}metrics`)).text();
    assert.match(metrics, /pictures_encoded_total\S* 2\n/);
  },

  async "pictures come back with a message that fails or is edited, and a large one is made smaller"(stage) {
    const tab = await stage.open(await stage.proxy(await stage.server(SEEING)));
    await choose(tab, await paint(tab, "red", [4096, 64]));
    (await tab.ask("")).cut();
    await tab.shows(".notice.bad", "broke");
    const [shrunk] = await sources(tab, "#attached");
    assert.match(shrunk, /^data:image\/jpeg/);
    const width = (image) => image.decode().then(() => image.naturalWidth);
    assert.equal(await tab.page.locator("#attached img").evaluate(width), 2048);
    await tab.chat("What is it?", "A line.");

    const blue = await paint(tab, "blue");
    await choose(tab, blue);
    await tab.button("Remove picture 1").waitFor();
    await tab.button("Edit").click();
    assert.deepEqual(await sources(tab, "#attached"), [shrunk]);
    await tab.button("Cancel").click();
    assert.deepEqual(await sources(tab, "#attached"), [blue]);
    await choose(tab, "data:,bm90IGEgcGljdHVyZQ==", "notes.png");
    await tab.shows(".notice.bad", "notes.png is not a picture");
  },

  async "a model that sees no pictures is offered none"(stage) {
    const tab = await stage.openScripted();
    await tab.shows("#health", "Ready");
    await hand(tab, "drop", await paint(tab, "red"));
    await tab.shows(".notice.bad", "does not see pictures");
    assert.equal(await tab.button("Attach").count(), 0);
    assert.deepEqual(await sources(tab, "#attached"), []);
  },
};
