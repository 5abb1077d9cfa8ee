// Users' and the server's words reach the page only as text, never as markup.

import { call, draw } from "./api.js";
import { Brush } from "./brush.js";

// As multiples of the side of the model's own square picture.
const RATIOS = { "1:1": [1, 1], "4:3": [9 / 8, 27 / 32], "3:4": [27 / 32, 9 / 8], "16:9": [5 / 4, 45 / 64], "9:16": [45 / 64, 5 / 4] };
const MOST_PICTURES = 200;

const $ = (id) => document.getElementById(id);
const make = (tag, properties, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};
const given = (id) => $(id).value.trim() || undefined;

const brush = new Brush($("mask"), $("cursor"), $("brush"));
let side = 1024;
let photo = null;
let drawing = null;

function complain(error) {
  $("error").hidden = !error;
  $("error").textContent = error ? error.message[0].toUpperCase() + error.message.slice(1) : "";
  if (error?.status === 401) {
    $("key-field").hidden = false;
    $("key").focus();
  }
}

function settings() {
  const ratio = RATIOS[$("form").elements.ratio.value];
  const rows = [...$("loras").querySelectorAll(".row")].map((row) => row.querySelectorAll("input"));
  return {
    prompt: $("prompt").value,
    size: photo ? "auto" : ratio.map((share) => Math.round((share * side) / 16) * 16).join("x"),
    seed: $("lock").checked ? given("seed") : undefined,
    steps: given("steps"),
    guidance_scale: given("guidance"),
    negative_prompt: given("negative"),
    strength: photo ? given("strength") : undefined,
    loras: rows.filter(([on]) => on.checked).map(([on, strength]) => ({ name: on.value, strength: Number(strength.value) })),
  };
}

function describe(record, seconds) {
  return [
    `${record.width}×${record.height}`,
    `seed ${record.seed}`,
    `${record.steps} steps`,
    record.guidance > 0 && `guidance ${record.guidance}`,
    "strength" in record && `strength ${record.strength}`,
    ...(record.loras ?? []).map((lora) => `${lora.name.replace(/\.safetensors$/, "")} ${lora.strength}`),
    `${seconds.toFixed(2)} s`,
  ].filter(Boolean).join(" · ");
}

// Returns a function that puts the form back as it is now.
function remember() {
  const inputs = [...$("form").querySelectorAll("input:not(#key, #file), textarea")];
  const states = inputs.map(({ value, checked }) => ({ value, checked }));
  return () => inputs.forEach((input, index) => Object.assign(input, states[index]));
}

function discard(card) {
  URL.revokeObjectURL(card.querySelector("img").src);
  card.remove();
}

async function submit(event) {
  event.preventDefault();
  if (drawing) return;
  const fields = settings(), restore = remember(), card = $("card").content.firstElementChild.cloneNode(true);
  const part = (selector) => card.querySelector(selector);
  part(".prompt").textContent = part("img").alt = fields.prompt;
  part(".settings").textContent = "Waiting…";
  $("gallery").prepend(card);
  complain(null);
  busy(new AbortController());
  try {
    const files = photo && { image: photo, mask: await brush.mask() };
    for await (const { blob, zimage: record, seconds } of draw(fields, files, $("key").value, drawing.signal)) {
      URL.revokeObjectURL(part("img").src);
      part("img").src = URL.createObjectURL(blob);
      part(".settings").textContent = record ? describe(record, seconds) : "Drawing…";
      if (!record) continue;
      $("seed").value = record.seed;
      Object.assign(part(".download"), { href: part("img").src, download: `zimage-${record.seed}.png` });
      part(".reuse").onclick = () => {
        restore();
        [$("seed").value, $("lock").checked] = [record.seed, true];
        $("prompt").focus();
      };
      part(".row").hidden = false;
    }
    if (part(".row").hidden) throw new Error("the server stopped before the picture was finished");
    card.scrollIntoView({ block: "nearest" });
    [...$("gallery").querySelectorAll("figure")].slice(MOST_PICTURES).forEach(discard);
  } catch (error) {
    discard(card);
    if (error.name !== "AbortError") complain(error);
  } finally {
    busy(null);
  }
}

function busy(controller) {
  drawing = controller;
  $("stop").hidden = !drawing;
  $("draw").ariaDisabled = Boolean(drawing);
}

async function takePhoto(file) {
  URL.revokeObjectURL($("photo").src);
  [photo, $("file").value] = [null, ""];
  if (file) {
    $("photo").src = URL.createObjectURL(file);
    try {
      await $("photo").decode();
      brush.fit($("photo"));
      photo = file;
      complain(null);
    } catch {
      complain(new Error(`the file ${file.name} is not a PNG, JPEG or WebP picture`));
    }
  }
  [$("editor").hidden, $("drop").hidden, $("ratios").disabled] = [!photo, Boolean(photo), Boolean(photo)];
}

async function listLoras() {
  const { data } = await (await call("v1/loras", $("key").value)).json();
  $("loras").hidden = !data.length;
  $("loras").replaceChildren($("loras").firstElementChild, ...data.map(({ id }) => make("div", { className: "row" },
    make("label", { className: "check" }, make("input", { type: "checkbox", value: id }), id),
    make("input", { type: "number", value: 1, step: 0.1, ariaLabel: `Strength of ${id}` }))));
}

async function awaitModel() {
  const health = await fetch("health").then((response) => response.json()).catch(() => ({ status: "not reachable" }));
  $("status").textContent = health.status === "loading" ? "loading the model…" : health.status;
  side = health.default_size ?? side;
  if (health.status !== "ready") setTimeout(awaitModel, 1000);
}

for (const name of Object.keys(RATIOS)) {
  $("ratios").append(make("label", {}, make("input", { type: "radio", name: "ratio", value: name, checked: name === "1:1" }), name));
}
$("form").onsubmit = submit;
$("seed").oninput = () => ($("lock").checked = Boolean(given("seed")));
$("key").onchange = () => listLoras().then(() => complain(null), complain);
$("stop").onclick = () => drawing?.abort();
$("file").onchange = () => takePhoto($("file").files[0]);
$("clear").onclick = () => brush.fit($("photo"));
$("remove").onclick = () => takePhoto(null).then(() => $("file").focus());
document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) submit(event);
  if (event.key === "Escape") drawing?.abort();
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = document.onpaste = (event) => {
  const [file] = (event.dataTransfer ?? event.clipboardData).files;
  if (!file) return;
  event.preventDefault();
  takePhoto(file);
};
awaitModel();
listLoras().catch(complain);
