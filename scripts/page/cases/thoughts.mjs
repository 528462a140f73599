// Thoughts are told from the answer once, by the server.

import assert from "node:assert/strict";

const CODE = 'text.split("</think>")[-1]';
const OPENS_THOUGHTS = "{% for message in messages %}{{ message.content }}{% endfor %}<think>\n";

export const cases = {
  async "the tag that ends thoughts is text in an answer, and stays in the history"(stage) {
    const tab = await stage.open(await stage.server());
    await tab.steer({ structured_outputs: { choice: [CODE] }, temperature: 0 });
    for (const question of ["Show the code.", "Again."]) {
      await tab.send(question);
      await tab.idle();
    }
    assert.deepEqual(await tab.turns(), ["Show the code.", CODE, "Again.", CODE]);
    assert.equal(await tab.reply.locator(".thoughts").isVisible(), false);
    assert.deepEqual(tab.requests.at(-1).messages[1], { role: "assistant", content: CODE, reasoning: "" });
  },

  async "a template that opens the thoughts has them in the fold, though they never close"(stage) {
    const tab = await stage.open(await stage.server({ flags: ["--chat-template", OPENS_THOUGHTS] }));
    const letterA = 64;
    await tab.steer({ logit_bias: { [letterA]: 100 }, max_tokens: 5 });
    await tab.send("Think.");
    await tab.idle();
    assert.equal(await tab.reply.locator(".thoughts div").textContent(), "aaaaa");
    assert.deepEqual(await tab.turns(), ["Think.", ""]);
    await tab.shows("#notice", "ran out of tokens");
  },

  async "thoughts are folded from the first token, and the fold stays as the reader leaves it"(stage) {
    const tab = await stage.openScripted();
    const reply = (await tab.ask("Well?")).think("Hm <b>");
    await tab.shows("summary", "Reasoning…");
    const thoughts = tab.reply.locator(".thoughts div");
    assert.equal(await thoughts.isVisible(), false);
    await tab.reply.locator("summary").press("Enter");

    reply.think(", so.").say("<think>Yes.</think>").end();
    await tab.idle();
    assert.equal(await thoughts.isVisible(), true);
    assert.equal(await thoughts.textContent(), "Hm <b>, so.");
    assert.deepEqual(await tab.turns(), ["Well?", "<think>Yes.</think>"]);
  },

  async "a reply that is cut in its thoughts leaves no empty turn"(stage) {
    const tab = await stage.openScripted();
    (await tab.ask("A riddle.")).think("Hm");
    await tab.shows("summary", "Reasoning");
    await tab.button("Stop").click();
    await tab.shows(".assistant footer", "stopped · no answer");
    await tab.chat("Be quick.", "A cat.");
    assert.deepEqual(tab.history(), ["user: A riddle.\n\nBe quick."]);
  },
};
