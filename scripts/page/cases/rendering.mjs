// Markdown, and the page's layout.

import assert from "node:assert/strict";

import { DESKTOP, PHONE } from "../stage.mjs";

const FENCE = "```";

const REPLY = `Here <b>it</b> is.
# Title
Some **bold**, *slanted* and \`coded\` text.
<img src="a.png" onerror="document.title='run'"><script>document.title='run'</script>
[bad](javascript:document.title='run') ![picture](https://example.invalid/b.png)

1. one
   - inner

2. two

> quoted

| a | b |
|---|---|
| 你好 | ${"wide ".repeat(30)} |

${FENCE}html
<b>${"long".repeat(40)}</b>
${FENCE}`;

/** Texts that must show just as they were written. */
const VERBATIM = [
  String.raw`\( x^2 \) and \[ a *b* c \]`,
  String.raw`$a *b* c$, $ \{x\} _i_ $ and $$\|x\| \\ y$$`,
  "\\[\na\n- b \\\\\n+ c\n\\]",
  "$$\n* a\n$$",
  String.raw`C:\*.txt, \\host\_share and \d+\.\d+`,
  "2 * 3 * 4, 2*3*4, x**2 + y**2 and (a)*(b)*(c)",
  "f(*args, **kwargs) and g(**a, **b)",
  "snake_case_name and __init__",
  "src/**/a/**/*.rs and */b/*",
  ">>> 1 + 1",
  "a ` b and [c](d)",
];

/** Markdown, a selector, and the texts of what it selects. */
const STRUCTURES = [
  ["这是**重点**。It costs $5, or **$6** with ***tax***.", "strong", ["重点", "$6", "tax"]],
  ["*a **b** c*", "em, em strong", ["a b c", "b"]],
  ["``a ` b`` and **`*c*`**", "code", ["a ` b", "*c*"]],
  ["([Rust](https://a.invalid/Rust_(language)))", "p, a[href$='Rust_(language)']", ["(Rust)", "Rust"]],
  ["(See https://a.invalid/_b_/c_(d).)", "p, a", ["(See https://a.invalid/_b_/c_(d).)", "https://a.invalid/_b_/c_(d)"]],
  [`${FENCE}\n${FENCE}python\nx\n${FENCE}\nafter`, "code, p", [`${FENCE}python\nx`, "after"]],
  [`${FENCE}markdown\n${FENCE}python\nx\n${FENCE}\n${FENCE}\nafter`, "code, p", [`${FENCE}python\nx\n${FENCE}`, "after"]],
  [`\`${FENCE}\n${FENCE}\n\tx\n${FENCE}\n\`${FENCE}`, "code", [`${FENCE}\n\tx\n${FENCE}`]],
  [`${FENCE}sh title="a b"\r\nls\r\n${FENCE}\r\n`, "figcaption span, code", ['sh title="a b"', "ls"]],
  ["3. a\n7. b", "li[value='3'], li[value='7']", ["a", "b"]],
  ["| a | b |\n|-|-|\n| `x | y` | $|z|$ | c \\| d |", "td", ["x | y", "$|z|$", "c | d"]],
];

export const cases = {
  async "a reply is Markdown, and markup in it stays text"(stage) {
    const tab = await stage.open(await stage.server());
    await tab.steer({ structured_outputs: { choice: [REPLY] }, temperature: 0 });
    await tab.send("<i>mine</i>");
    await tab.idle();
    const found = await tab.reply.locator("h2, strong, em, p code, a, ol ul li, blockquote, td:first-child").allTextContents();
    assert.deepEqual(found, ["Title", "bold", "slanted", "coded", "picture", "inner", "quoted", "你好"]);
    assert.match(await tab.reply.textContent(), /<script>document\.title.*\n\[bad\]\(javascript:/);
    assert.equal(await tab.page.locator("#turns :is(img, script, b, i)").count(), 0);
    assert.equal(await tab.page.title(), "Jumar");
  },

  async "no character of a reply is lost"(stage) {
    const tab = await stage.openScripted();
    for (const text of VERBATIM) {
      await tab.chat("Next.", text);
      assert.equal(await tab.reply.locator(".text").textContent(), text);
    }
    for (const [text, selector, expected] of STRUCTURES) {
      await tab.chat("Next.", text);
      assert.deepEqual(await tab.reply.locator(".text").locator(selector).allTextContents(), expected);
    }
  },

  async "a reply looks the same at every length, whether it grew there or came whole"(stage) {
    const tab = await stage.openScripted();
    const text = [REPLY, ...VERBATIM, ...STRUCTURES.map(([markdown]) => markdown)].join("\n\n");
    const firstDifference = await tab.page.evaluate(async (text) => {
      const { GrowingMarkdown } = await import(new URL("ui/markdown.js", location.href));
      const grown = new GrowingMarkdown();
      for (let length = 1; length <= text.length; length++) {
        const whole = new GrowingMarkdown();
        for (const markdown of [grown, whole]) markdown.show(text.slice(0, length));
        if (!grown.node.isEqualNode(whole.node)) return text.slice(0, length);
      }
      return null;
    }, text);
    assert.equal(firstDifference, null);
  },

  async "it fits a phone's width, and follows dark mode"(stage) {
    const tab = await stage.openScripted();
    const { page } = tab;
    await tab.chat("long".repeat(50), REPLY);
    const overflows = (nodes) => nodes.map((node) => node.scrollWidth - node.clientWidth);
    for (const viewport of [DESKTOP, PHONE]) {
      await page.setViewportSize(viewport);
      assert.deepEqual(await page.locator("html, aside, #scroller").evaluateAll(overflows), [0, 0, 0]);
      await tab.assertInView("#send");
    }

    const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await background();
    await page.emulateMedia({ colorScheme: "dark" });
    assert.notEqual(await background(), light);
  },
};
