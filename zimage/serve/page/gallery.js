// The saved pictures, a page at a time, and one of them large.

import { blob, call, json, pathOf } from "./api.js";
import { $, fromTemplate, guarded, make, show } from "./dom.js";

const SHOWN_FIELDS = { seed: "seed", steps: "steps", sampler: "", strength: "strength", variation: "variation" };
const deleted = [];
let listing = 0;
let viewed;

// The page adds those that need the form or the queue.
export const actions = {
  async download(entry) {
    const { prompt = "", seed = "" } = entry.settings?.fields ?? {};
    const words = prompt.toLowerCase().match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 40);
    // The microseconds in the gallery's name keep two pictures of one prompt and seed apart.
    const microseconds = entry.name.slice(16, 22);
    const download = words && entry.has_metadata ? `${words}-${seed}-${microseconds}.png` : entry.name;
    const link = make("a", { href: URL.createObjectURL(await blob(pathOf(entry))), download });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  },
  async favourite(entry, card) {
    await call(`${pathOf(entry)}/favourite?favourite=${!entry.favourite}`, { method: "PUT" });
    entry.favourite = !entry.favourite;
    card.querySelector("[data-action=favourite]").ariaPressed = entry.favourite;
  },
  async delete(entry, card) {
    // The server answers with the picture's name in the trash, which differs if that name was taken.
    deleted.push(await json(pathOf(entry), { method: "DELETE" }));
    discard(card);
    $("deleted").hidden = false;
  },
};

function describe({ size, settings }) {
  const fields = settings?.fields ?? {};
  const given = Object.entries(SHOWN_FIELDS).filter(([name]) => fields[name]);
  return [
    size.join("×"),
    ...given.map(([name, label]) => `${label} ${fields[name]}`.trim()),
    fields.cfg_scale > 1 && `CFG ${fields.cfg_scale}`,
    ...(settings?.loras ?? []).map(({ name, strength }) => `${name} ${strength}`),
  ].filter(Boolean).join(" · ");
}

// A picture is behind the key, so it is fetched here, once it is nearly in sight.
const sighting = new IntersectionObserver((changes) => {
  for (const { target: card } of changes.filter((change) => change.isIntersecting)) {
    sighting.unobserve(card);
    blob(`${pathOf(card.entry)}?small=true`).then((small) => show(card.querySelector("img"), small), () => {});
  }
}, { rootMargin: "600px" });

function cardOf(entry) {
  const card = Object.assign(fromTemplate("card"), { entry });
  card.querySelector(".prompt").textContent = entry.settings?.fields.prompt ?? entry.name;
  card.querySelector(".settings").textContent = describe(entry);
  card.querySelector("img").style.aspectRatio = entry.size[1] ? entry.size.join("/") : 1;
  card.querySelector(".open").onclick = guarded(() => view(card));
  for (const button of card.querySelectorAll("[data-action]")) {
    button.onclick = guarded(() => actions[button.dataset.action](entry, card));
    button.hidden = !entry.settings && ["reuse", "vary"].includes(button.dataset.action);
  }
  card.querySelector("[data-action=favourite]").ariaPressed = entry.favourite;
  sighting.observe(card);
  return card;
}

function discard(card) {
  sighting.unobserve(card);
  show(card.querySelector("img"), null);
  card.remove();
}

export function addPicture(entry) {
  const older = [...$("gallery").children].find((card) => card.entry.name <= entry.name);
  if (older?.entry.name !== entry.name) $("gallery").insertBefore(cardOf(entry), older ?? null);
}

// Shows the newest pictures that fit the search or, with `older`, the next ones.
export async function list(older = false) {
  // Only the newest listing is shown, since an earlier one may be answered after it.
  const turn = ++listing;
  const earlier = [...$("gallery").children];
  const before = older && earlier.length ? { before: earlier.at(-1).entry.name } : {};
  const query = new URLSearchParams({ search: $("search").value, favourites: $("favourites").checked, ...before });
  const { entries, more } = await json(`pictures?${query}`);
  if (turn !== listing) return;
  if (!older) earlier.forEach(discard);
  entries.forEach(addPicture);
  $("older").hidden = !more;
  // Only now is it known whether the gallery is empty. The style sheet hides this line while there are pictures.
  $("empty").hidden = false;
}

async function view(card) {
  viewed = card;
  if (!$("viewer").open) $("viewer").showModal();
  const picture = await blob(pathOf(card.entry));
  if (viewed !== card) return;
  show($("large"), picture);
  $("large").alt = card.querySelector(".prompt").textContent;
}

const step = guarded(async (older) => {
  if (older && !viewed.nextElementSibling && !$("older").hidden) await list(true);
  const card = older ? viewed.nextElementSibling : viewed.previousElementSibling;
  if (card) await view(card);
});

$("viewer").onkeydown = ({ key }) => {
  if (key === "ArrowLeft" || key === "ArrowRight") step(key === "ArrowRight");
};
$("newer-picture").onclick = () => step(false);
$("older-picture").onclick = () => step(true);
$("close").onclick = () => $("viewer").close();
$("viewer").onclose = () => viewed.querySelector(".open").focus();
$("search").oninput = $("favourites").onchange = guarded(() => list());
$("older").onclick = guarded(() => list(true));
$("restore").onclick = guarded(async () => {
  addPicture(await json(`${pathOf(deleted.at(-1))}/restore`, { method: "POST" }));
  deleted.pop();
  $("deleted").hidden = !deleted.length;
});
