// Starts the page, and handles Draw and the key.

import "./dropping.js";
import "./live.js";
import { takeTokenFromLink } from "./api.js";
import { $ } from "./dom.js";
import { readFiles } from "./editor.js";
import { afterFilling } from "./filling.js";
import { followServer, prepareForm, reconnect } from "./following.js";
import { applicableSettings } from "./form.js";
import { guarded } from "./messages.js";
import { enqueue } from "./queue.js";
import { loadText, saveText } from "./storage.js";

const readRequest = () => afterFilling(() => ({ ...applicableSettings(), files: readFiles() }));
const draw = guarded(() => enqueue(prepareForm().then(readRequest)));

$("form").onsubmit = (event) => {
  event.preventDefault();
  draw();
};
document.onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || event.isComposing) return;
  if (document.querySelector("dialog[open]")) return;
  event.preventDefault();
  if (!event.repeat) draw();
};

// The second click of a double click would act again, perhaps on whatever has moved under the pointer.
// So would a key that is held down.
function ignoreRepeat(event) {
  const isRepeat = event.type === "click" ? event.detail > 1 : event.repeat && event.key === "Enter";
  if (!isRepeat || !event.target.closest("button:not([data-repeats])")) return;
  event.preventDefault();
  event.stopPropagation();
}
document.addEventListener("click", ignoreRepeat, true);
document.addEventListener("keydown", ignoreRepeat, true);

$("key").value = loadText("key") ?? "";
$("key-field").hidden = !$("key").value;
$("key").oninput = () => {
  saveText("key", $("key").value);
  reconnect();
};
// Pasting the link into an open tab changes only the fragment, which does not reload the page.
window.onhashchange = () => {
  if (takeTokenFromLink()) reconnect();
};
takeTokenFromLink();
followServer();
