// The form's words and numbers. Each goes to the server as it was typed, and is checked there.

import { $, capitalised, make } from "./dom.js";
import { listLoras, readLoras, writeLoras } from "./loras.js";
import { placeSliders } from "./sliders.js";
import { loadText, saveText } from "./storage.js";

// As multiples of the side of the model's own square picture.
const RATIOS = { "1:1": [1, 1], "4:3": [9 / 8, 27 / 32], "3:4": [27 / 32, 9 / 8], "16:9": [5 / 4, 45 / 64], "9:16": [45 / 64, 5 / 4] };
// For each setting, the pictures or settings of which it needs one.
const needs = new Map();
// A text box changes some line breaks. So what was put into each is kept, and is used until it is edited.
const written = new WeakMap();
let pictures = {};

// What the server has said of itself and of its model.
export const server = { default_size: 1024, defaults: {}, has_metadata: false };
export const field = (name) => $("form").elements[name];
export const onChange = (listener) => $("form").addEventListener("settingschange", listener);
export const randomSeed = () => String(crypto.getRandomValues(new Uint32Array(1))[0]);
const inputs = () => [...$("form").querySelectorAll("[name]")];

function valueOf(input) {
  if (input.type === "checkbox") return input.checked ? "true" : "";
  return written.get(input)?.shown === input.value ? written.get(input).exact : input.value;
}

function setValue(input, value = "") {
  if (input.type === "checkbox") input.checked = value.toLowerCase() === "true";
  else input.value = value;
  written.set(input, { shown: input.value, exact: value });
}

export function readSettings() {
  const values = inputs().map((input) => [input.name, valueOf(input)]);
  return { fields: Object.fromEntries(values.filter(([, value]) => value.trim())), loras: readLoras() };
}

// Replaces every setting, so that nothing of the last picture is left over.
export function writeSettings({ fields, loras }) {
  for (const input of inputs()) setValue(input, fields[input.name]);
  writeLoras(loras);
  changed();
}

export function setFields(fields) {
  for (const [name, value] of Object.entries(fields)) setValue(field(name), value);
  changed();
}

// Says which of the image, the mask and the control image the form now has.
export function setPictures(present) {
  pictures = present;
  changed();
}

function applies(name, fields) {
  // Without its mask this one would redraw the whole photo, so it is sent all the same, and refused.
  if (name === "only_masked") return pictures.image;
  const isUsed = (other) => pictures[other] || (fields[other] && applies(other, fields));
  return !needs.get(name)?.length || needs.get(name).some(isUsed);
}

// Leaves out the settings that lack what they need. The form shows those dimmed.
export function applicableSettings() {
  const { fields, loras } = readSettings();
  return { fields: Object.fromEntries(Object.entries(fields).filter(([name]) => applies(name, fields))), loras };
}

function needsPhoto(name) {
  const needed = needs.get(name) ?? [];
  return name === "image" || (needed.length > 0 && needed.every(needsPhoto));
}

// Denoise needs no photo, but with one it takes the place of the strength.
export const photoFieldNames = () => [...inputs().map(({ name }) => name).filter(needsPhoto), "denoise"];

function defaultStrength(fields) {
  if (pictures.mask || fields.outpaint) return server.defaults.masked_strength;
  return fields.hires ? 0 : server.defaults.strength;
}

function refresh() {
  const { fields } = readSettings();
  for (const input of inputs()) input.closest("label, .slider").classList.toggle("unused", !applies(input.name, fields));
  field("strength").placeholder = defaultStrength(fields) ?? "auto";
  field("control_strength").placeholder = server.defaults.control_strength ?? "auto";
  field("steps").placeholder = server.default_steps ?? "auto";
  field("steps").previousElementSibling.max = 2 * (server.default_steps ?? 8);
  placeSliders();
}

function changed() {
  refresh();
  // With --no-metadata, the prompt is kept off the browser's disk too.
  if (server.has_metadata) saveText("form", readSettings());
  $("form").dispatchEvent(new Event("settingschange"));
}

export function showModel(health) {
  const isNew = health.default_steps !== server.default_steps;
  Object.assign(server, health);
  if (health.has_control_net) $("control").hidden = false;
  if (isNew) refresh();
}

function addInput({ name, label, help, choices, switch: isSwitch }) {
  const options = Object.entries({ "": "auto", ...choices }).map(([value, text]) => new Option(text, value));
  const input = choices ? make("select", { name }, ...options) : make("input", { name, type: isSwitch ? "checkbox" : "text" });
  const parts = isSwitch ? [input, capitalised(label)] : [capitalised(label), input];
  $("more").append(make("label", { title: help, className: isSwitch ? "check" : "" }, ...parts));
  setValue(input, loadText("form")?.fields[name]);
}

// Adds an input for each of the server's settings that has none, and a row for each LoRA.
export function buildForm({ fields, loras, defaults, has_metadata }) {
  Object.assign(server, { defaults, has_metadata });
  needs.set("mask", ["image"]);
  for (const each of fields) {
    needs.set(each.name, each.needs);
    if (!field(each.name)) addInput(each);
  }
  listLoras(loras);
  if (!has_metadata) saveText("form", null);
  changed();
}

for (const [name, shares] of Object.entries(RATIOS)) {
  const onclick = () => {
    const [width, height] = shares.map((share) => String(Math.round((share * server.default_size) / 16) * 16));
    setFields({ width, height });
  };
  $("ratios").append(make("button", { type: "button", onclick }, name));
}
writeSettings(loadText("form") ?? { fields: {}, loras: [] });
$("form").addEventListener("input", changed);
