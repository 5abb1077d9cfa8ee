// Files that are dropped, pasted or chosen, and pictures that are dragged from the gallery to the form.

import { blob, json, pathOf, posting } from "./api.js";
import { $, capitalised } from "./dom.js";
import { setControl, setMaskFile } from "./editor.js";
import { edit, fill, useSettings } from "./filling.js";
import { guarded } from "./messages.js";

const CARD_TYPE = "application/x-zimage-picture";

// A browser reads a file only when it is used, and by then the file may have been moved.
async function inMemory(file) {
  try {
    return new File([await file.arrayBuffer()], file.name, { type: file.type });
  } catch {
    throw new Error(`the file ${file.name} cannot be read; it may be a folder, or have been moved`);
  }
}

// A picture that has settings offers them. Any other is a photo to edit, and is refused as one if it is no picture.
async function receive(file) {
  const settings = await json("settings", posting({ image: file })).catch(() => null);
  if (!settings) return edit(() => file);
  const lacking = settings.lacking?.length ? ` It will differ, for lack of ${settings.lacking.join(", ")}.` : "";
  $("offer-text").textContent = settings.error ? capitalised(settings.error) : `“${settings.fields.prompt ?? ""}”${lacking}`;
  $("use").hidden = Boolean(settings.error);
  $("offer").querySelector("form").onsubmit = ({ submitter }) => {
    if (submitter.value === "settings") useSettings(settings);
    if (submitter.value === "photo") edit(() => file);
  };
  $("offer").showModal();
}

// Each takes the promise of a file.
const takePhoto = guarded(async (reading) => receive(await reading));
const takeControl = (reading) => fill(async () => setControl(await reading));
const takeMask = (reading) => fill(async () => setMaskFile(await reading));

function takerAt(element) {
  if (element.closest?.("#control")) return takeControl;
  return element === $("mask-file") ? takeMask : takePhoto;
}

for (const input of document.querySelectorAll("input[type=file]")) {
  input.onchange = () => {
    if (input.files.length) takerAt(input)(inMemory(input.files[0]));
    input.value = "";
  };
}
$("mask-marks").onchange = () => fill(() => setMaskFile());
$("control-remove").onclick = () => fill(() => setControl(undefined));

// A card shows only a thumbnail, so it carries its name, and the whole picture is fetched when it is dropped.
$("gallery").ondragstart = ({ target, dataTransfer }) => {
  if (target.entry) dataTransfer.setData(CARD_TYPE, target.entry.name);
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  const { target, dataTransfer } = event;
  const name = dataTransfer.getData(CARD_TYPE);
  if (!name && !dataTransfer.files.length) return;
  event.preventDefault();
  if (!name) takerAt(target)(inMemory(dataTransfer.files[0]));
  else if ($("form").contains(target)) takerAt(target)(blob(pathOf({ name })));
};
document.onpaste = (event) => {
  const { files } = event.clipboardData;
  // A word processor copies a picture of its text beside the text.
  if (!files.length || event.clipboardData.getData("text/plain").trim()) return;
  event.preventDefault();
  takePhoto(inMemory(files[0]));
};
