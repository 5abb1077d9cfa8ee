// Follows the server. Its answers bring the queue, the pictures that changed, and the model's state.

import { json } from "./api.js";
import { $ } from "./dom.js";
import { setFiles } from "./editor.js";
import { afterFilling } from "./filling.js";
import { showFinished } from "./finished.js";
import { buildForm, showModel } from "./form.js";
import { applyChanges, filter, list, retryThumbnails } from "./gallery.js";
import { clearConnectionError, complain, notify } from "./messages.js";
import { showQueue } from "./queue.js";
import { load } from "./storage.js";
import { sleep } from "./tasks.js";
import { updateViewer } from "./viewer.js";

// The server answers every 2 s even with no news, so a longer silence means that it has frozen.
const SILENCE_MILLISECONDS = 8000;
// Steps can come a hundred times a second, and each answer takes time from the drawing.
const PAUSE_MILLISECONDS = 100;
const RETRY_MILLISECONDS = 1000;
const STATES = { loading: "loading the model…", failed: "the model failed to load" };

// How far this tab has followed the server's changes.
let seen = {};
let wake = () => {};
let preparing = null;

const untilWoken = () => new Promise((resolve) => (wake = resolve));
export const reconnect = () => wake();

// Builds the form, and brings back its pictures. Nothing is drawn before that.
export function prepareForm() {
  preparing ??= afterFilling(async () => {
    buildForm(await json("form"));
    await setFiles((await load("form")) ?? {}).catch(complain);
  }).catch((error) => {
    preparing = null;
    throw error;
  });
  return preparing;
}

async function ask(query) {
  const silence = new AbortController();
  const timer = setTimeout(() => silence.abort(), SILENCE_MILLISECONDS);
  try {
    return await json(`changes?${new URLSearchParams(query)}`, { signal: silence.signal });
  } finally {
    clearTimeout(timer);
  }
}

async function followOnce() {
  const asked = filter();
  const news = await ask({ ...seen, ...asked });
  await prepareForm();
  // After a restart the server may have other LoRAs and flags.
  if (seen.run && seen.run !== news.seen.run) buildForm(await json("form"));
  clearConnectionError();
  showModel(news.health);
  $("status").textContent = STATES[news.health.status] ?? news.health.status;
  // The server judged these pictures by a search that has changed since, so it is asked again.
  if (JSON.stringify(asked) !== JSON.stringify(filter())) return;
  if (news.pictures) await showPictures(news.pictures);
  else await list();
  showQueue(news.queue);
  retryThumbnails();
  seen = news.seen;
}

async function showPictures(changes) {
  await applyChanges(changes);
  updateViewer(changes).catch(complain);
  showFinished(changes);
  // A prompt that was sent while the model loaded gets its notices only now.
  const withNotices = changes.findLast(({ notices }) => notices.length);
  if (withNotices) notify(withNotices.notices);
}

export async function followServer() {
  while (true) {
    // A browser opens only six connections to a server, so a tab that is out of sight uses none.
    if (document.hidden) await untilWoken();
    const woken = untilWoken();
    try {
      await followOnce();
      await sleep(PAUSE_MILLISECONDS);
    } catch (error) {
      const isRefused = error.status === 401 || error.status === 403;
      $("status").textContent = isRefused ? "locked" : "not answering";
      if (error.name !== "AbortError" && !error.isUnreachable) complain(error);
      // Asking again with the same key would only fill the server's log.
      await (isRefused ? woken : sleep(RETRY_MILLISECONDS));
    }
  }
}

document.addEventListener("visibilitychange", reconnect);
