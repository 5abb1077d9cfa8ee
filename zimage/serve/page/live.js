// Live: one picture that follows the form, on a held seed. It exists only in this tab, until Keep saves it.

import { blobIn, call, posting, postingRequest } from "./api.js";
import { $, capitalised, show } from "./dom.js";
import { readFiles, revision } from "./editor.js";
import { afterFilling } from "./filling.js";
import { applicableSettings, onChange, randomSeed, setFields } from "./form.js";
import { guarded } from "./messages.js";
import { sleep } from "./tasks.js";

const RETRY_MILLISECONDS = 1000;
let heldSeed = randomSeed();
// The settings that were last asked for, as text, and the controller that cancels their picture while it is drawn.
let asked = null;
let drawing = null;
// The picture on the screen, with its seed and the files that it was made from.
let shown = null;
let isDragging = false;

function say(text, isRefusal = false) {
  $("live-text").textContent = text;
  $("live-text").classList.toggle("refused", isRefusal);
}

function setDrawing(controller) {
  drawing = controller;
  $("live").ariaBusy = Boolean(controller);
}

function cancel() {
  drawing?.abort();
  setDrawing(null);
}

function setShown(picture) {
  shown = picture;
  show($("live-picture"), picture?.picture);
  Object.assign($("keep"), { disabled: !picture, textContent: "Keep" });
}

function liveSettings() {
  const { fields, loras } = applicableSettings();
  delete fields.n;
  if (!fields.seed || fields.seed.trim() === "-1") fields.seed = heldSeed;
  return { fields, loras };
}

// A drag changes the settings at every frame. If each change cancelled the picture, none would ever be finished.
// So during a drag the picture is left to finish, and the release cancels it as any other change does.
function follow() {
  if (!$("live-switch").checked || (isDragging && drawing)) return;
  const settings = liveSettings();
  const wanted = JSON.stringify([settings, revision]);
  if (wanted === asked) return;
  asked = wanted;
  cancel();
  if (settings.fields.prompt) draw(settings);
  else say("Type a prompt, and the picture follows it.");
}

async function draw(settings) {
  setDrawing(new AbortController());
  const { signal } = drawing;
  try {
    const files = readFiles();
    const response = await call("live", { ...postingRequest({ ...settings, files }), signal });
    const picture = await blobIn(response);
    signal.throwIfAborted();
    setShown({ picture, seed: settings.fields.seed, ...files });
    const notices = JSON.parse(response.headers.get("X-Notices"));
    say([`Seed ${settings.fields.seed}.`, ...notices.map(capitalised)].join(" "));
  } catch (error) {
    if (!signal.aborted) say(capitalised(error.message), true);
    if (error.isUnreachable || error.status === 429) {
      await sleep(RETRY_MILLISECONDS);
      if (!signal.aborted) asked = null;
    }
  }
  if (signal.aborted) return;
  setDrawing(null);
  followWhenFilled();
}

const followWhenFilled = () => afterFilling(follow);

// The form also hears this event, just afterwards. With the later `change` event, the first picture would be asked for twice.
$("live-switch").oninput = ({ target: { checked } }) => {
  $("live").hidden = !checked;
  asked = null;
  cancel();
  if (checked) $("live").scrollIntoView({ block: "nearest" });
  followWhenFilled();
};
$("new-seed").onclick = () => {
  heldSeed = randomSeed();
  setFields({ seed: "" });
};
$("keep").onclick = guarded(async () => {
  const kept = shown;
  $("keep").disabled = true;
  try {
    await call("live/keep", posting(kept));
    if (shown === kept) $("keep").textContent = "Kept";
  } catch (error) {
    $("keep").disabled = false;
    throw error;
  }
});
$("form").addEventListener("pointerdown", ({ target }) => {
  isDragging = target.matches("[type=range], canvas");
});
for (const type of ["pointerup", "pointercancel"]) {
  window.addEventListener(type, () => {
    if (isDragging) followWhenFilled();
    isDragging = false;
  });
}
onChange(followWhenFilled);
