// Joins the form, the queue and the gallery.

import { blob, json, pathOf, posting, takeTokenFromLink } from "./api.js";
import { $, capitalised, complain, guarded } from "./dom.js";
import { readFiles, setFiles, setPhoto } from "./editor.js";
import { applicable, buildForm, field, model, readSettings, setSize, writeSettings } from "./form.js";
import { actions, list } from "./gallery.js";
import { enqueue, stopFirst } from "./queue.js";
import { load, loadText, saveText } from "./storage.js";

const VARIATION = "0.2";
const HEALTH_MILLISECONDS = 2000;
const STATES = { loading: "loading the model…", failed: "the model failed to load" };
// Drawing waits until the form's files are in place, and until the server has said what each setting needs.
let filling = load("form").then((files) => files && setFiles(files)).catch(complain);
let connected = false;

async function connect() {
  const form = await json("form");
  if (!connected) buildForm(form);
  connected = true;
  if ($("error").dataset.status === "401") complain(null);
  await list();
}

async function submit() {
  complain(null);
  if (!connected) await connect();
  await filling;
  const { fields, loras } = readSettings();
  const files = await readFiles();
  enqueue({ fields: applicable(fields, files), loras, files });
}

async function sourcesOf({ sources }) {
  const pairs = Object.entries(sources).map(async ([name, hash]) => [name, await blob(`sources/${hash}`)]);
  return Object.fromEntries(await Promise.all(pairs));
}

function fill(work) {
  complain(null);
  filling = filling.then(work).catch(complain);
}

// Nothing changes unless all that the picture was made from is at hand.
const reuse = (settings) => fill(async () => {
  await setFiles(await sourcesOf(settings));
  writeSettings(settings);
  field("prompt").focus();
});

const edit = (fetchPhoto, prompt) => fill(async () => {
  await setPhoto(await fetchPhoto());
  if (prompt) field("prompt").value = prompt;
  setSize("", "");
  $("easel").scrollIntoView({ block: "start" });
});

Object.assign(actions, {
  reuse: (entry) => reuse(entry.settings),
  edit: (entry) => edit(() => blob(pathOf(entry)), entry.settings?.fields.prompt),
  async vary({ settings }) {
    const variation_seed = String(crypto.getRandomValues(new Uint32Array(1))[0]);
    const fields = { variation: VARIATION, ...settings.fields, variation_seed };
    enqueue({ fields, loras: settings.loras, files: await sourcesOf(settings) });
  },
  async enlarge(entry) {
    const { fields: { prompt }, loras } = entry.settings ?? readSettings();
    enqueue({ fields: { prompt, hires: "2" }, loras, files: { image: await blob(pathOf(entry)) } });
  },
});

// A picture that has settings offers them. Any other is a photo to edit.
async function receive(file) {
  const settings = await json("settings", posting({ image: file })).catch(() => null);
  if (!settings) return edit(() => file);
  const lacking = settings.lacking?.length ? ` It will differ, for lack of ${settings.lacking.join(", ")}.` : "";
  $("offer-text").textContent = settings.error ? capitalised(settings.error) : `“${settings.fields.prompt ?? ""}”${lacking}`;
  $("use").hidden = Boolean(settings.error);
  $("offer").returnValue = "";
  $("offer").onclose = ({ target }) => {
    if (target.returnValue === "settings") reuse(settings);
    if (target.returnValue === "photo") edit(() => file);
  };
  $("offer").showModal();
}

async function watchHealth() {
  const health = await fetch("health").then((response) => response.json()).catch(() => ({ status: "not reachable" }));
  $("status").textContent = STATES[health.status] ?? health.status;
  model.side = health.default_size ?? model.side;
  if (health.has_control_net) $("control").hidden = false;
  setTimeout(watchHealth, HEALTH_MILLISECONDS);
}

$("form").onsubmit = (event) => {
  event.preventDefault();
  guarded(submit)();
};
// The second click of a double click is no second prompt.
$("draw").onclick = (event) => {
  if (event.detail > 1) event.preventDefault();
};
$("key").value = loadText("key") ?? "";
$("key-field").hidden = !$("key").value;
$("key").oninput = () => {
  saveText("key", $("key").value);
  connect().catch(() => {});
};
$("file").onchange = ({ target }) => {
  receive(target.files[0]);
  target.value = "";
};
document.onkeydown = (event) => {
  if (document.querySelector("dialog[open]") || event.repeat || event.isComposing) return;
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("form").onsubmit(event);
  if (event.key === "Escape" && event.target !== $("search")) stopFirst();
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = document.onpaste = (event) => {
  const data = event.dataTransfer ?? event.clipboardData;
  // A word processor copies a picture of its text beside the text.
  if (!data.files.length || event.clipboardData?.getData("text/plain").trim()) return;
  event.preventDefault();
  receive(data.files[0]);
};
// Pasting the link into an open tab changes only the fragment, which does not reload the page.
window.onhashchange = () => {
  if (takeTokenFromLink()) connect().catch(complain);
};
takeTokenFromLink();
watchHealth();
connect().catch(complain);
