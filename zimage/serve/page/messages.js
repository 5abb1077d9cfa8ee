// What the page tells the user: an error, notices, and the offer to undo something.

import { $, capitalised } from "./dom.js";

const UNDO_MILLISECONDS = 10_000;
let shownError = null;
// Each has its words, and the function that undoes it. The newest is last.
let undoable = [];
let undoTimer;

function setText(id, text) {
  $(id).hidden = !text;
  $(id).querySelector("p").textContent = text;
}

export function complain(error) {
  shownError = error;
  setText("error", error ? capitalised(error.message) : "");
  if (error?.code === "invalid_api_key") $("key-field").hidden = false;
}

export function clearConnectionError() {
  if (shownError?.isUnreachable || shownError?.status === 401) complain(null);
}

export const notify = (notices) => setText("notice", notices.map(capitalised).join("\n"));

export function clearMessages() {
  complain(null);
  notify([]);
}

// Returns a handler whose failure is shown.
export const guarded = (handler) => async (...values) => {
  try {
    await handler(...values);
  } catch (error) {
    complain(error);
  }
};

function showUndoable() {
  const { text = "", label = "" } = undoable.at(-1) ?? {};
  setText("undoable", text);
  $("undoable").querySelector("button").textContent = label;
  clearTimeout(undoTimer);
  if (text) undoTimer = setTimeout(forgetUndoable, UNDO_MILLISECONDS);
}

function forgetUndoable() {
  undoable = [];
  showUndoable();
}

export function offerUndo(text, label, undo) {
  undoable.push({ text, label, undo });
  showUndoable();
}

$("error").querySelector("button").onclick = () => complain(null);
$("notice").querySelector("button").onclick = () => notify([]);
$("undoable").querySelector("button").onclick = guarded(async () => {
  const last = undoable.pop();
  showUndoable();
  try {
    await last.undo();
  } catch (error) {
    if (error.isUnreachable) offerUndo(last.text, last.label, last.undo);
    throw error;
  }
});
