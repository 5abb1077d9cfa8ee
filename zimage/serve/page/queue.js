// The prompts that wait, each with its step bar and its own Stop. A reload or a failing server only pauses them.

import { draw, pngOf } from "./api.js";
import { $, complain, fromTemplate, show } from "./dom.js";
import { addPicture } from "./gallery.js";
import { forget, loadAll, save } from "./storage.js";

// One more than is being drawn keeps the GPU busy, and leaves the browser connections for the gallery.
const SENT_AT_ONCE = 2;
const PREFIX = "job ";
const jobs = new Map();
// Tabs share their storage, so each tells the others which jobs it has taken.
const tabs = new BroadcastChannel("queue");
let lastArrival = 0;

export function enqueue(request) {
  // The keys sort in the order of arrival.
  lastArrival = Math.max(Date.now(), lastArrival + 1);
  const key = `${PREFIX}${lastArrival}`;
  save(key, request);
  start([add(key, request)]);
}

export const stopFirst = () => $("queue").querySelector("article:not(.paused) button")?.click();

function add(key, request) {
  const job = { key, request, card: fromTemplate("job"), stop: new AbortController() };
  job.card.querySelector(".prompt").textContent = request.fields.prompt ?? "";
  job.card.querySelector("button").onclick = () => end(job);
  $("queue").append(job.card);
  jobs.set(key, job);
  return job;
}

function setState(job, state) {
  job.card.className = job.state = state;
  job.card.querySelector(".state").textContent = state === "paused" ? "Paused" : "Waiting…";
  job.card.querySelector("progress").value = 0;
  show(job.card.querySelector("img"), null);
}

function remove(job) {
  job.stop.abort();
  show(job.card.querySelector("img"), null);
  job.card.remove();
  jobs.delete(job.key);
}

function end(job) {
  remove(job);
  forget(job.key);
}

const inState = (...states) => [...jobs.values()].filter(({ state }) => states.includes(state));
const claim = () => tabs.postMessage({ taken: inState("waiting", "sent").map(({ key }) => key) });

function start(chosen) {
  for (const job of chosen) setState(job, "waiting");
  claim();
  for (let slot = 0; slot < SENT_AT_ONCE; slot++) advance();
}

// Sends the first job that waits, if there is room for it.
async function advance() {
  const [job] = inState("waiting");
  if (inState("sent").length === SENT_AT_ONCE || !job) return;
  setState(job, "sent");
  try {
    await run(job);
    end(job);
  } catch (error) {
    if (error.name !== "AbortError" && !job.allDrawn) complain(error);
    if (error.type === "invalid_request_error" || job.allDrawn) end(job);
    else setState(job, "paused");
  }
  advance();
}

async function run(job) {
  const { card, stop } = job;
  const count = parseInt(job.request.fields.n ?? 1);
  let left = count;
  for await (const event of draw(job.request, stop.signal)) {
    if (event.type === "step") {
      card.querySelector("progress").value = event.step / event.steps;
      const which = count > 1 ? `Picture ${event.picture + 1} of ${count}, step` : "Step";
      card.querySelector(".state").textContent = `${which} ${event.step} of ${event.steps}`;
    } else if (event.type === "preview") {
      show(card.querySelector("img"), pngOf(event.png));
    } else {
      addPicture(event);
      left -= 1;
      job.allDrawn = !left;
      job.request = rest(job.request, event.settings.fields, left);
      if (left && jobs.has(job.key)) save(job.key, job.request);
    }
  }
  if (left) throw new Error("the server stopped before the picture was finished");
}

// Returns the request for the pictures after one that was drawn, which take the next seeds or the next neighbours.
function rest(request, drawn, left) {
  const counter = drawn.variation ? "variation_seed" : "seed";
  const next = { n: String(left), seed: drawn.seed, [counter]: String(BigInt(drawn[counter] ?? 0) + 1n) };
  return { ...request, fields: { ...request.fields, ...next } };
}

$("resume").onclick = () => {
  complain(null);
  start(inState("paused"));
};
// A message lists the jobs that another tab has taken, or is empty when a new tab asks for that list.
tabs.onmessage = ({ data: { taken } }) => {
  if (taken) inState("paused").filter(({ key }) => taken.includes(key)).forEach(remove);
  else claim();
};
loadAll(PREFIX).then((stored) => {
  for (const [key, request] of stored) if (!jobs.has(key)) setState(add(key, request), "paused");
  tabs.postMessage({});
});
window.onbeforeunload = (event) => {
  if (inState("waiting", "sent").length) event.preventDefault();
};
