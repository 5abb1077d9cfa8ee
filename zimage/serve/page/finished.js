// Shows a picture that has just been drawn, if its card is out of sight: below the form on a phone, or hidden by a search.

import { $, show } from "./dom.js";
import { cardOf, thumbnailOf } from "./gallery.js";
import { guarded } from "./messages.js";
import { view } from "./viewer.js";

let shown = null;

function isInSight(card) {
  if (!card) return false;
  const { top, bottom } = card.getBoundingClientRect();
  return top >= 0 && bottom <= innerHeight;
}

function hide() {
  shown = null;
  $("finished").hidden = true;
}

export async function showFinished(changes) {
  if (changes.some(({ name }) => name === shown?.name)) hide();
  const entry = changes.findLast((change) => change.is_from_queue && change.entry)?.entry;
  if (!entry) return;
  if (isInSight(cardOf(entry.name))) return hide();
  shown = entry;
  const thumbnail = await thumbnailOf(entry).catch(() => null);
  if (shown !== entry || !thumbnail) return;
  show($("finished").querySelector("img"), thumbnail);
  $("finished").hidden = false;
}

$("finished").onclick = guarded(async () => {
  const entry = shown;
  hide();
  await view(entry);
});
// It covers a part of the page, so it goes once the user touches anything else.
document.addEventListener("pointerdown", ({ target }) => {
  if (!$("finished").contains(target)) hide();
});
