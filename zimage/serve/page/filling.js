// Fills the form from a picture or a file. Whatever is drawn next waits until that is done.

import { blob } from "./api.js";
import { $ } from "./dom.js";
import { editorState, setFiles, setPhoto } from "./editor.js";
import { field, photoFieldNames, readSettings, setFields, writeSettings } from "./form.js";
import { clearMessages, complain, notify, offerUndo } from "./messages.js";
import { oneAtATime } from "./tasks.js";

export const afterFilling = oneAtATime();

export function fill(work) {
  clearMessages();
  return afterFilling(work).catch(complain);
}

// A painted mask is work, so a change that takes it away can be undone.
const fillUndoably = (work) => fill(async () => {
  const [settings, files] = [readSettings(), editorState()];
  await work();
  if (!files.history.done.length) return;
  offerUndo("The photo and its mask were put away.", "Bring them back", () => fill(async () => {
    await setFiles(files);
    writeSettings(settings);
  }));
});

export async function sourcesOf({ sources }) {
  const pairs = Object.entries(sources).map(async ([name, hash]) => [name, await blob(`sources/${hash}`)]);
  return Object.fromEntries(await Promise.all(pairs));
}

// The form's pictures stay, and so do the settings that belong to them, unless these settings are of an edit.
function writeBesidePictures({ fields, loras, sources }) {
  const kept = sources.image || !editorState().image ? [] : photoFieldNames();
  const ofPhoto = Object.entries(readSettings().fields).filter(([name]) => kept.includes(name));
  writeSettings({ fields: { ...Object.fromEntries(ofPhoto), ...fields }, loras });
}

async function writeWithSources(settings) {
  try {
    await setFiles(await sourcesOf(settings));
    writeSettings(settings);
  } catch (error) {
    if (error.status !== 404) throw error;
    writeBesidePictures(settings);
    notify(["The settings are filled in, but this gallery does not have the photo that it was made from."]);
  }
}

// Makes the form draw that very picture.
export const reuse = (settings) => fillUndoably(async () => {
  await writeWithSources(settings);
  field("prompt").focus();
});

// Takes the settings of a dropped picture. It replaces no picture that the form has.
export const useSettings = (settings) => fill(async () => {
  const { image, control_image } = editorState();
  if (image || control_image) writeBesidePictures(settings);
  else await writeWithSources(settings);
  field("prompt").focus();
});

// What was set for the last photo does not carry over to the next.
function clearFields(...others) {
  setFields(Object.fromEntries([...photoFieldNames(), ...others].map((name) => [name, ""])));
}

export const edit = (fetchPhoto, prompt) => fillUndoably(async () => {
  await setPhoto(await fetchPhoto());
  clearFields("width", "height");
  if (prompt) setFields({ prompt });
  $("easel").scrollIntoView({ block: "center" });
});

$("remove").onclick = () => fillUndoably(async () => {
  await setPhoto(undefined);
  clearFields();
  $("file").focus();
});
