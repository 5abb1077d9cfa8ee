// The form's pictures: the photo with its mask, and the control image.

import { json, pngOf, posting } from "./api.js";
import { Brush } from "./brush.js";
import { $, complain, guarded, show } from "./dom.js";
import { field, setField } from "./form.js";
import { save } from "./storage.js";

const remember = async () => save("form", await readFiles());
const brush = new Brush($("mask"), $("cursor"), $("brush"), $("eraser"), remember);
let photo;
let control;
// The mask's file is kept as it was chosen, so that it can be read again with other marks.
let maskFile;
// A picture that is asked for while the server reads that file waits for the mask.
let maskLoading;

export async function readFiles() {
  await maskLoading;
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
  maskFile = undefined;
  $("mask-marks").value = "";
  $("editor").hidden = !file;
  $("drop").hidden = Boolean(file);
  await remember();
}

// The server reads the file, so that it means what it does to every other front end.
async function loadMaskFile() {
  const marked = await json("mask", posting({ image: photo, mask: maskFile, mask_marks: $("mask-marks").value }));
  await brush.load(pngOf(marked.png));
  if (marked.is_cut_out && !field("mask_blur").value) setField("mask_blur", "0");
}

async function useMaskFile() {
  if (!maskFile) return;
  complain(null);
  maskLoading = loadMaskFile().catch(complain);
  await remember();
}

export async function setControl(file) {
  if (file) await requirePicture(file);
  control = file;
  show($("control-image"), file);
  $("control-shown").hidden = !file;
  $("control-drop").hidden = Boolean(file);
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
$("mask-file").onchange = guarded(async ({ target }) => {
  [maskFile] = target.files;
  target.value = "";
  await useMaskFile();
});
$("mask-marks").onchange = guarded(useMaskFile);
$("control-remove").onclick = () => setControl(undefined);
$("control-file").onchange = guarded(async ({ target }) => {
  const [file] = target.files;
  target.value = "";
  await setControl(file);
});
