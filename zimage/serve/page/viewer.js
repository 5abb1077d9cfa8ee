// One picture large, with its settings and its actions. An edit can be compared with its source.

import { bindActions } from "./actions.js";
import { blob, pathOf } from "./api.js";
import { describe, titleOf } from "./captions.js";
import { $, fromTemplate, show } from "./dom.js";
import { cardOf, neighbourOf } from "./gallery.js";
import { guarded } from "./messages.js";

const actions = $("large-actions").appendChild(fromTemplate("actions"));
let viewed = null;

const isViewed = ({ name, version }) => viewed?.name === name && viewed.version === version;

export async function view(entry) {
  const isNew = !isViewed(entry);
  viewed = entry;
  $("large-prompt").textContent = $("large").alt = titleOf(entry);
  $("large-settings").textContent = describe(entry);
  bindActions(actions, entry);
  if (!$("viewer").open) {
    // All else is inert while the dialog is open, so the messages move into it.
    $("viewer").append($("messages"));
    $("viewer").showModal();
  }
  if (!isNew) return;
  // The last picture must not stand under this one's words, even if this one never arrives.
  show($("large"), null);
  showSource(null);
  $("frame").style.setProperty("--ratio", entry.size[0] / entry.size[1] || 1);
  $("compare").hidden = !entry.settings?.sources.image;
  const picture = await blob(pathOf(entry));
  if (isViewed(entry)) show($("large"), picture);
}

// Lays the source where it lies in the picture: within any new margins, and cropped as the server cropped it.
function placeSource({ size: [width, height], settings: { fields, sources } }) {
  const [left, top, right, bottom] = (fields.outpaint ?? "0,0,0,0").split(",").map(Number);
  const frameWidth = "min(100cqw, var(--ratio) * 100cqh)";
  Object.assign($("source").style, {
    left: `calc(${frameWidth} * ${left / width})`,
    width: `calc(${frameWidth} * ${1 - (left + right) / width})`,
    top: `${(100 * top) / height}%`,
    height: `${100 - (100 * (top + bottom)) / height}%`,
    objectFit: sources.mask || fields.image_fit === "stretch" ? "fill" : "cover",
  });
}

function showSource(source) {
  show($("source"), source);
  $("before").hidden = $("divider").hidden = !source;
  $("compare").ariaPressed = Boolean(source);
  $("divider").value = 50;
  moveDivider();
}

function moveDivider() {
  $("frame").style.setProperty("--shown", `${$("divider").value}%`);
}

async function toggleSource() {
  if (!$("before").hidden) return showSource(null);
  const entry = viewed;
  const source = await blob(`sources/${entry.settings.sources.image}?small=true`);
  if (!isViewed(entry)) return;
  placeSource(entry);
  showSource(source);
  $("divider").focus();
}

const step = guarded(async (isOlder) => {
  const entry = await neighbourOf(viewed.name, isOlder);
  if (entry && viewed) await view(entry);
});

// The view closes if its picture is deleted, in this tab or in another.
export async function updateViewer(changes) {
  const change = changes.findLast(({ name }) => name === viewed?.name);
  if (change?.entry) await view(change.entry);
  else if (change) $("viewer").close();
}

$("gallery").onclick = guarded(async ({ target }) => {
  if (target.closest(".open")) await view(target.closest("figure").entry);
});
$("viewer").onkeydown = ({ key, target }) => {
  if (target !== $("divider") && (key === "ArrowLeft" || key === "ArrowRight")) step(key === "ArrowRight");
};
$("viewer").onclose = () => {
  if ($("viewer").open) return; // It was opened again before this event arrived.
  $("queue").before($("messages"));
  if ($("gallery").contains(document.activeElement)) cardOf(viewed.name)?.querySelector(".open").focus();
  viewed = null;
};
$("newer-picture").onclick = () => step(false);
$("older-picture").onclick = () => step(true);
$("close").onclick = () => $("viewer").close();
$("compare").onclick = guarded(toggleSource);
$("divider").oninput = moveDivider;
