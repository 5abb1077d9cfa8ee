// The grid of saved pictures that fit the search, newest first, a page at a time.

import { bindActions } from "./actions.js";
import { blob, json, pathOf } from "./api.js";
import { describe, titleOf } from "./captions.js";
import { $, fromTemplate, show } from "./dom.js";
import { guarded } from "./messages.js";
import { oneAtATime } from "./tasks.js";

// Listings and changes take turns, so that an old answer never replaces a newer one.
const inTurn = oneAtATime();
// The name at which the listing stopped, or null if there are no older pictures.
let before = null;
let newestListing = 0;

const cards = () => [...$("gallery").children];
export const cardOf = (name) => cards().find((card) => card.entry.name === name);
export const filter = () => ({ search: $("search").value, favourites: $("favourites").checked });
export const thumbnailOf = (entry) => blob(`${pathOf(entry)}?small=true`);

// A picture is behind the token, so it is fetched here, once it is nearly in sight.
const sighting = new IntersectionObserver((changes) => {
  for (const { target: card } of changes.filter((change) => change.isIntersecting)) {
    sighting.unobserve(card);
    thumbnailOf(card.entry).then(
      (small) => card.isConnected && show(card.querySelector("img"), small),
      (error) => (card.isBlank = error.isUnreachable),
    );
  }
}, { rootMargin: "600px" });

// Fetches again the thumbnails that were asked for while the server was away.
export function retryThumbnails() {
  for (const card of cards().filter(({ isBlank }) => isBlank)) {
    card.isBlank = false;
    sighting.observe(card);
  }
}

function addCard(name) {
  const card = fromTemplate("card");
  card.append(fromTemplate("actions"));
  $("gallery").insertBefore(card, cards().find(({ entry }) => entry.name < name) ?? null);
  return card;
}

function put(entry) {
  const card = cardOf(entry.name) ?? addCard(entry.name);
  if (card.entry?.version !== entry.version) sighting.observe(card);
  card.entry = entry;
  card.querySelector(".open").ariaLabel = `View large: ${titleOf(entry)}`;
  card.querySelector(".prompt").textContent = titleOf(entry);
  card.querySelector(".settings").textContent = describe(entry);
  bindActions(card.querySelector(".actions"), entry);
}

function discard(card) {
  if (card.querySelector(":focus-visible")) (card.nextElementSibling ?? card.previousElementSibling)?.querySelector(".open").focus();
  sighting.unobserve(card);
  show(card.querySelector("img"), null);
  card.remove();
}

function emptyText({ search, favourites }) {
  if (search.trim()) return `No ${favourites ? "favourite" : "picture"} matches this search.`;
  return favourites ? "There are no favourites yet." : "There are no pictures here yet.";
}

async function fetchPage(more) {
  const asked = filter();
  const page = await json(`pictures?${new URLSearchParams({ ...asked, ...more })}`);
  before = page.before;
  $("older").hidden = !before;
  // The style sheet hides this line while there are pictures.
  Object.assign($("empty"), { hidden: Boolean(before), textContent: emptyText(asked) });
  return page.entries;
}

export function list() {
  const listing = ++newestListing;
  return inTurn(async () => {
    if (listing !== newestListing) return;
    const entries = await fetchPage({});
    cards().filter((card) => !entries.some(({ name }) => name === card.entry.name)).forEach(discard);
    entries.forEach(put);
  });
}

export const listOlder = () => inTurn(async () => {
  if (before) (await fetchPage({ before })).forEach(put);
});

// A picture that is older than the listing is left for its own page.
export const applyChanges = (changes) => inTurn(() => {
  for (const { name, entry, matches } of changes) {
    if (matches && (!before || name >= before)) put(entry);
    else if (cardOf(name)) discard(cardOf(name));
  }
});

// Returns the entry of the next older or newer card, if there is one. The picture itself need not have a card.
export async function neighbourOf(name, isOlder) {
  const find = () => (isOlder ? cards().find(({ entry }) => entry.name < name) : cards().findLast(({ entry }) => entry.name > name));
  if (isOlder && !find()) await listOlder();
  return find()?.entry;
}

$("search").oninput = $("favourites").onchange = guarded(list);
$("older").onclick = guarded(listOlder);
