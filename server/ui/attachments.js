// The pictures that go with the message being written: attached, pasted or dropped. Each is a `data:` URL.

import { button, byId, element } from "./dom.js";
import * as notice from "./notice.js";
import * as store from "./store.js";

const SERVERS_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif", "image/bmp"];
/** A larger file becomes a JPEG, since a browser keeps only some 5 MB of a chat. */
const LARGEST_KEPT_BYTES = 300_000;
const LONGEST_SIDE = 2048;
const JPEG_QUALITY = 0.85;

const tray = byId("attached");
const picker = byId("picker");

let pictures = [];
/** While the last message is being edited, those that were attached before. */
let setAside = [];
/** Null until the server has said. */
let modelSees = null;
/** Settles once the files that were given so far are attached. Null if they are. */
export let reading = null;

export function setModelSees(sees) {
  modelSees = sees;
  byId("attach").hidden = !sees;
}

export function isEmpty() {
  return pictures.length === 0;
}

/** Takes the pictures out of the tray, and ends an edit. */
export function take() {
  const taken = pictures;
  show(setAside, []);
  return taken;
}

/** Puts a message's pictures back, ahead of those that have been attached since. */
export function giveBack(earlier) {
  show([...earlier, ...pictures], setAside);
}

export function edit(edited) {
  show(edited, pictures);
}

/** The pictures among what was saved. Nothing else may become the address of an image. */
export function among(saved) {
  return Array.isArray(saved) ? saved.filter((url) => typeof url === "string" && url.startsWith("data:image/")) : [];
}

export function thumbnail(url, index) {
  return element("img", [], { src: url, alt: `Picture ${index + 1}` });
}

function show(shown, picturesSetAside) {
  restore(shown, picturesSetAside);
  store.save("attached", { pictures, setAside });
}

function restore(shown, picturesSetAside) {
  pictures = shown;
  setAside = picturesSetAside;
  const item = (url, index) => {
    const remove = () => {
      show(pictures.toSpliced(index, 1), setAside);
      byId("message").focus();
    };
    return element("li", [thumbnail(url, index), button("×", remove, { ariaLabel: `Remove picture ${index + 1}` })]);
  };
  tray.replaceChildren(...pictures.map(item));
  tray.hidden = isEmpty();
}

/** Attaches files in the order in which they were given, however long each takes to read. */
function attach(files) {
  if (modelSees === false) {
    notice.show("This model does not see pictures.", { bad: true });
    return;
  }
  const attachAll = async (earlier) => {
    await earlier;
    for (const file of files) {
      const url = await read(file).catch(() => null);
      if (url) show([...pictures, url], setAside);
      else notice.show(`${file.name} is not a picture that this browser can read.`, { bad: true });
    }
    if (reading === done) reading = null;
  };
  const done = attachAll(reading);
  reading = done;
}

async function read(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= LARGEST_KEPT_BYTES && SERVERS_TYPES.includes(file.type)) return asDataUrl(file);

  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", [], { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
}

const saved = store.load("attached");
restore(among(saved?.pictures), among(saved?.setAside));

byId("attach").addEventListener("click", () => picker.click());
picker.addEventListener("change", () => {
  attach([...picker.files]);
  picker.value = "";
  byId("message").focus();
});
byId("message").addEventListener("paste", ({ clipboardData }) => {
  // An office program adds a picture of the text that was copied, and it is the text that is meant.
  const isRichText = ["text/plain", "text/html"].every((type) => clipboardData.types.includes(type));
  if (clipboardData.files.length > 0 && !isRichText) attach([...clipboardData.files]);
});
// Left to itself, the browser would leave the page for the file.
document.addEventListener("dragover", (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
});
document.addEventListener("drop", (event) => {
  if (event.dataTransfer.files.length === 0) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
