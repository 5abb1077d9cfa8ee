// The form's pictures: the photo with its mask, and the control image.

import { blob, json, pngOf, posting } from "./api.js";
import { attachBrush } from "./brush.js";
import { $, show } from "./dom.js";
import { field, server, setFields, setPictures } from "./form.js";
import { Mask } from "./mask.js";
import { save } from "./storage.js";

const mask = new Mask($("mask"));
let photo;
let control;
// The mask's file is kept as it was chosen, so that it can be read again with other marks.
let maskFile;
let requestFiles = null;
// It grows whenever one of the pictures changes.
export let revision = 0;

// Returns what `setFiles` takes.
export const editorState = () => ({ image: photo, control_image: control, history: mask.history });

// Returns the files of a request. Live asks at every key, and the mask's file takes a while to make.
export function readFiles() {
  requestFiles ??= { image: photo, control_image: control, mask: photo && mask.file() };
  return requestFiles;
}

function announce(hasMask) {
  revision += 1;
  requestFiles = null;
  setPictures({ image: Boolean(photo), mask: hasMask, control_image: Boolean(control) });
}

function changed() {
  $("undo").disabled = !mask.done.length;
  $("redo").disabled = !mask.undone.length;
  save("form", server.has_metadata ? editorState() : null);
  announce(!mask.isEmpty());
}

// The server opens the file, so that a picture it cannot use is refused now, and one it can is shown as it sees it.
async function previewOf(file) {
  try {
    return file && (await blob("photo", posting({ image: file })));
  } catch (error) {
    if (file.name) error.message = error.message.replace("the file", () => `the file ${file.name}`);
    throw error;
  }
}

async function showPhoto(file, preview, history) {
  show($("photo"), preview);
  if (file) await $("photo").decode();
  const [width, height] = file ? [$("photo").naturalWidth, $("photo").naturalHeight] : [1, 1];
  await mask.reset(width, height, history);
  $("easel").style.setProperty("--ratio", width / height);
  photo = file;
  maskFile = undefined;
  $("mask-marks").value = "";
  $("eraser").checked = false;
  $("editor").hidden = !file;
  $("drop").hidden = Boolean(file);
}

function showControl(file, preview) {
  control = file;
  show($("control-image"), preview);
  $("control-shown").hidden = !file;
  $("control-drop").hidden = Boolean(file);
  if (file) $("control").hidden = false;
}

export async function setPhoto(file) {
  await showPhoto(file, await previewOf(file));
  changed();
}

export async function setControl(file) {
  showControl(file, await previewOf(file));
  changed();
}

// The mask is a white-on-black file, or the history of a painted one. Nothing changes if a picture is refused.
export async function setFiles({ image, control_image, mask: file, history = { done: file ? [{ file }] : [] } }) {
  const [photoPreview, controlPreview] = await Promise.all([image, control_image].map(previewOf));
  await showPhoto(image, photoPreview, history);
  showControl(control_image, controlPreview);
  changed();
}

// The server reads the file, so that it means what it does to every other front end.
export async function setMaskFile(file = maskFile) {
  maskFile = file;
  if (!file) return;
  const marked = await json("mask", posting({ image: photo, mask: file, mask_marks: $("mask-marks").value }));
  await mask.load(pngOf(marked.png));
  if (marked.is_cut_out && !field("mask_blur").value) setFields({ mask_blur: "0" });
  changed();
}

// Looking at every pixel at each move of the brush would be slow, so a stroke that is under way counts as a mask.
attachBrush(mask, () => announce(true), changed);
