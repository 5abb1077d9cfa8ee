// The form's words and numbers. Each goes to the server as it was typed, and is checked there.

import { $, capitalised, make } from "./dom.js";
import { loadText, saveText } from "./storage.js";

// As multiples of the side of the model's own square picture.
const RATIOS = { "1:1": [1, 1], "4:3": [9 / 8, 27 / 32], "3:4": [27 / 32, 9 / 8], "16:9": [5 / 4, 45 / 64], "9:16": [45 / 64, 5 / 4] };
const LABELS = { cfg_scale: "CFG scale (1 is off)", cfg_truncation: "CFG truncation", cfg_normalization: "CFG normalisation" };
// A setting is sent only with one of the pictures or settings that it needs.
const NEEDS = new Map();

export const model = { side: 1024 };
export const field = (name) => $("form").elements[name];
const inputs = () => [...$("form").querySelectorAll("[name]")];
const loraRows = () => [...$("loras").querySelectorAll(".row")].map((row) => [...row.querySelectorAll("input")]);
const valueOf = (input) => (input.type === "checkbox" ? (input.checked ? "true" : "") : input.value);

export function readSettings() {
  return {
    fields: Object.fromEntries(inputs().map((input) => [input.name, valueOf(input)]).filter(([, value]) => value.trim())),
    loras: loraRows().filter(([on]) => on.checked).map(([on, strength]) => ({ name: on.value, strength: strength.value })),
  };
}

// Replaces every setting, so that nothing of the last picture is left over.
export function writeSettings({ fields, loras }) {
  for (const input of inputs()) {
    if (input.type === "checkbox") input.checked = fields[input.name]?.toLowerCase() === "true";
    else input.value = fields[input.name] ?? "";
  }
  loras.forEach(({ name }) => addLora(name));
  for (const [on, strength] of loraRows()) {
    const lora = loras.find(({ name }) => name === on.value);
    on.checked = Boolean(lora);
    strength.value = lora?.strength ?? 1;
  }
  remember();
}

export function applicable(fields, files) {
  const pictures = { ...files, init_image: files.image };
  const isSent = (name) => pictures[name] || (fields[name] && applies(name));
  const applies = (name) => !NEEDS.get(name)?.length || NEEDS.get(name).some(isSent);
  return Object.fromEntries(Object.entries(fields).filter(([name]) => applies(name)));
}

export function setField(name, value) {
  field(name).value = value;
  remember();
}

export function setSize(width, height) {
  setField("width", width);
  setField("height", height);
}

// Adds an input for each of the server's settings that has none, and a row for each LoRA.
export function buildForm({ fields, loras }) {
  const typed = loadText("form");
  for (const { name, help, needs, choices, switch: isSwitch } of fields) {
    NEEDS.set(name, needs);
    if (field(name)) continue;
    const label = LABELS[name] ?? capitalised(name.replaceAll("_", " "));
    const options = Object.entries({ "": "auto", ...choices }).map(([value, text]) => new Option(text, value));
    const input = choices ? make("select", { name }, ...options) : make("input", { name, type: isSwitch ? "checkbox" : "text" });
    const parts = isSwitch ? [input, label] : [label, input];
    $("more").append(make("label", { title: help, className: isSwitch ? "check" : name }, ...parts));
  }
  loras.forEach(addLora);
  if (typed) writeSettings(typed);
}

function addLora(name) {
  if (loraRows().some(([on]) => on.value === name)) return;
  $("loras").hidden = false;
  $("loras").append(make("div", { className: "row" },
    make("label", { className: "check" }, make("input", { type: "checkbox", value: name }), name),
    make("input", { value: 1, inputMode: "decimal", ariaLabel: `Strength of ${name}` })));
}

// Until the server has been heard, what is stored for the inputs that are not yet there is kept.
function remember() {
  const { fields, loras } = readSettings();
  const absent = Object.entries(loadText("form")?.fields ?? {}).filter(([name]) => !field(name));
  saveText("form", { fields: { ...Object.fromEntries(absent), ...fields }, loras });
}

for (const [name, shares] of Object.entries(RATIOS)) {
  const onclick = () => setSize(...shares.map((share) => Math.round((share * model.side) / 16) * 16));
  $("ratios").append(make("button", { type: "button", onclick }, name));
}
if (loadText("form")) writeSettings(loadText("form"));
$("form").addEventListener("input", remember);
