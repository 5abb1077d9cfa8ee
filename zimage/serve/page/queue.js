// Shows the server's queue, and adds to it.

import { blob, call, json, postingRequest } from "./api.js";
import { $, capitalised, fromTemplate, show } from "./dom.js";
import { reuse } from "./filling.js";
import { clearMessages, guarded, notify } from "./messages.js";
import { oneAtATime } from "./tasks.js";

// By the prompt's name.
const rows = new Map();
const inOrder = oneAtATime();

// It takes a request or the promise of one. Requests reach the server in the order of these calls.
export function enqueue(request) {
  clearMessages();
  return inOrder(async () => notify((await json("queue", postingRequest(await request))).notices));
}

function addRow(name) {
  const row = fromTemplate("queued-prompt");
  row.querySelector(".stop").onclick = guarded(() => call(`queue/${name}`, { method: "DELETE" }));
  row.querySelector(".retry").onclick = guarded(() => call(`queue/${name}/retry`, { method: "POST" }));
  row.querySelector(".reuse").onclick = guarded(async () => reuse(await json(`queue/${name}`)));
  $("prompts").append(row);
  rows.set(name, row);
  return row;
}

function stateText({ state, error, progress, count, drawn }) {
  if (state === "failed") return capitalised(error);
  let text = state === "paused" ? "paused" : "waiting…";
  if (progress) text = `step ${progress.step} of ${progress.steps}`;
  return count > 1 ? `${drawn + 1} of ${count}: ${text}` : capitalised(text);
}

async function showPreview(row, { name, preview }) {
  if (row.preview === preview) return;
  row.preview = preview;
  // The picture may be finished before its preview is fetched.
  const picture = preview && (await blob(`queue/${name}/preview`).catch(() => null));
  if (row.preview === preview) show(row.querySelector("img"), picture);
}

export function showQueue(prompts) {
  for (const [name, row] of rows) {
    if (prompts.some((prompt) => prompt.name === name)) continue;
    showPreview(row, { name, preview: null });
    row.remove();
    rows.delete(name);
  }
  for (const prompt of prompts) {
    const row = rows.get(prompt.name) ?? addRow(prompt.name);
    row.className = prompt.state;
    row.querySelector(".prompt").textContent = row.querySelector(".prompt").title = prompt.prompt;
    row.querySelector(".state").textContent = stateText(prompt);
    row.querySelector("progress").value = prompt.progress ? prompt.progress.step / prompt.progress.steps : 0;
    row.querySelector(".stop").textContent = ["paused", "failed"].includes(prompt.state) ? "Remove" : "Stop";
    showPreview(row, prompt);
  }
  $("queue").hidden = !prompts.length;
  $("resume").hidden = !prompts.some(({ state }) => state === "paused");
}

$("resume").onclick = guarded(() => call("queue/resume", { method: "POST" }));
