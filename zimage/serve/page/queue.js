// The prompts that wait, each with its step bar and its own Stop.

import { draw } from "./api.js";
import { $, complain, fromTemplate, show } from "./dom.js";

// One more than is being drawn keeps the GPU busy, and leaves the browser connections for the gallery.
const SENT_AT_ONCE = 2;
const waiting = [];
let sent = 0;

export function enqueue(request, onPicture) {
  const job = { request, onPicture, card: fromTemplate("job"), stop: new AbortController() };
  job.card.querySelector(".prompt").textContent = request.fields.prompt ?? "";
  job.card.querySelector("button").onclick = () => {
    job.stop.abort();
    job.card.remove();
  };
  $("queue").append(job.card);
  waiting.push(job);
  advance();
}

export const stopFirst = () => $("queue").querySelector("button")?.click();

async function advance() {
  if (sent === SENT_AT_ONCE || !waiting.length) return;
  const job = waiting.shift();
  sent += 1;
  try {
    await run(job);
  } catch (error) {
    if (error.name !== "AbortError") complain(error);
  }
  show(job.card.querySelector("img"), null);
  job.card.remove();
  sent -= 1;
  advance();
}

async function run({ request, onPicture, card, stop }) {
  const count = parseInt(request.fields.n ?? 1);
  let finished = 0;
  for await (const event of draw(request, stop.signal)) {
    if (event.type === "step") {
      card.querySelector("progress").value = event.step / event.steps;
      const which = count > 1 ? `Picture ${event.picture + 1} of ${count}, step` : "Step";
      card.querySelector(".state").textContent = `${which} ${event.step} of ${event.steps}`;
    } else if (event.type === "preview") {
      show(card.querySelector("img"), new Blob([Uint8Array.from(atob(event.png), (letter) => letter.charCodeAt(0))]));
    } else {
      finished += 1;
      onPicture(event);
    }
  }
  if (finished < count) throw new Error("the server stopped before the picture was finished");
}

window.onbeforeunload = (event) => {
  if ($("queue").children.length) event.preventDefault();
};
