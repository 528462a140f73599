// The one message above the composer, where it is in view however long the conversation is.

import { button, byId, element } from "./dom.js";

/** Shows a sentence, with any small print, and any `action` as a button: `{ label, run }`. */
export function show(sentence, { bad = false, smallPrint = "", action = null }) {
  const words = element("p", [sentence, element("small", [smallPrint])]);
  const notice = element("div", [words], { className: bad ? "notice bad" : "notice" });
  if (action) notice.append(button(action.label, action.run));
  notice.append(button("×", clear, { className: "quiet", ariaLabel: "Dismiss" }));
  byId("notice").replaceChildren(notice);
}

export function clear() {
  byId("notice").replaceChildren();
}
