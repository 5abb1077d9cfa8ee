// The server, as the page needs it. Every failure becomes an Error with words for the user.

import { $ } from "./dom.js";
import { loadText, saveText } from "./storage.js";

// The gallery's token comes in the link's fragment, which a browser sends to no server, not even as a Referer.
let tokenFromLink = null;

// Moves the token out of the address bar, where a screenshot would show it. Returns whether there was one.
export function takeTokenFromLink() {
  const token = location.hash.match(/^#token=(\w+)$/)?.[1];
  if (!token) return false;
  tokenFromLink = token;
  history.replaceState(null, "", location.pathname);
  return true;
}

function unreachable(error) {
  if (error.name === "AbortError") throw error;
  throw Object.assign(new Error("the server cannot be reached; is it still running?"), { isUnreachable: true });
}

export async function call(path, options = {}) {
  const key = $("key").value.trim();
  // A header holds bytes, so the key goes as its UTF-8.
  const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  const token = tokenFromLink ?? loadText("token");
  if (token) headers["X-Gallery-Token"] = token;
  const response = await fetch(`gallery/${path}`, { ...options, headers }).catch(unreachable);
  // A link's token is stored only once it has worked, so that a wrong link cannot replace the right token.
  if (token && token === tokenFromLink) {
    if (response.ok) saveText("token", token);
    tokenFromLink = null;
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const { message = `the server answered ${response.status}`, code } = body?.error ?? {};
  // An answer that is not in the server's own shape comes from a proxy that could not reach it.
  throw Object.assign(new Error(message), { code, status: response.status, isUnreachable: !body });
}

export const json = async (path, options) => (await call(path, options)).json().catch(unreachable);
export const blobIn = (response) => response.blob().catch(unreachable);
export const blob = async (path, options) => blobIn(await call(path, options));
export const pathOf = (entry) => `pictures/${encodeURIComponent(entry.name)}`;

export function pngOf(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Blob([bytes], { type: "image/png" });
}

export function posting(entries) {
  const body = new FormData();
  for (const [name, value] of Object.entries(entries)) if (value) body.append(name, value);
  return { method: "POST", body };
}

// The settings go as JSON, since a browser would change the line breaks in a plain field.
export function postingRequest({ fields, loras, files }) {
  return posting({ settings: JSON.stringify({ ...fields, loras }), ...files });
}
