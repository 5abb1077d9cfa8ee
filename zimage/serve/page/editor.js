// The form's pictures: the photo with its mask, and the control image.

import { Brush } from "./brush.js";
import { $, guarded, show } from "./dom.js";
import { save } from "./storage.js";

const remember = async () => save("form", await readFiles());
const brush = new Brush($("mask"), $("cursor"), $("brush"), $("eraser"), remember);
let photo;
let control;

export async function readFiles() {
  return { image: photo, control_image: control, mask: photo && (await brush.mask()) };
}

// The file is tried first, so that a wrong one replaces nothing.
async function requirePicture(file) {
  const probe = new Image();
  show(probe, file);
  try {
    await probe.decode();
  } catch {
    throw new Error(`${file.name ? `the file ${file.name}` : "that"} is not a picture that this browser can show`);
  } finally {
    show(probe, null);
  }
}

export async function setPhoto(file, mask) {
  if (file) await requirePicture(file);
  show($("photo"), file);
  if (file) {
    await $("photo").decode();
    await brush.fit($("photo"), mask);
  }
  photo = file;
  [$("editor").hidden, $("drop").hidden] = [!file, Boolean(file)];
  await remember();
}

export async function setControl(file) {
  if (file) await requirePicture(file);
  control = file;
  show($("control-image"), file);
  [$("control-shown").hidden, $("control-drop").hidden] = [!file, Boolean(file)];
  if (file) $("control").hidden = false;
  await remember();
}

export async function setFiles({ image, mask, control_image }) {
  await setPhoto(image, mask);
  await setControl(control_image);
}

$("undo").onclick = () => brush.undo();
$("clear").onclick = () => brush.clear();
$("remove").onclick = () => setPhoto(undefined).then(() => $("file").focus());
$("control-remove").onclick = () => setControl(undefined);
$("control-file").onchange = guarded(async ({ target }) => {
  const [file] = target.files;
  target.value = "";
  await setControl(file);
});
