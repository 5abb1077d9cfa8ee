// The server, as the page needs it. Every failure becomes an Error with words for the user.

export async function call(path, key, options = {}) {
  const headers = key ? { Authorization: `Bearer ${key}`, ...options.headers } : options.headers;
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("the server cannot be reached; is it still running?");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status });
}

// A seed can be larger than a JavaScript number holds exactly, so it is kept as its digits.
const parse = (text) => JSON.parse(text.replace(/"seed": (\d+)/g, '"seed": "$1"'));

// Yields previews, and then the picture.
export async function* draw(fields, files, key, signal) {
  fields = { ...fields, stream: true, partial_images: 3 };
  let path = "v1/images/generations";
  let options = { body: JSON.stringify(fields), headers: { "Content-Type": "application/json" } };
  if (files) {
    const body = new FormData();
    for (const [name, value] of Object.entries({ ...fields, loras: JSON.stringify(fields.loras), ...files })) {
      if (value !== undefined) body.append(name, value);
    }
    [path, options] = ["v1/images/edits", { body }];
  }
  const response = await call(path, key, { method: "POST", signal, ...options });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk; !(chunk = await reader.read()).done; ) {
    const events = (rest + chunk.value).split("\n\n");
    rest = events.pop();
    for (const text of events) {
      const event = parse(text.slice(text.indexOf("data: ") + 6));
      if (event.error) throw new Error(event.error.message);
      const bytes = Uint8Array.from(atob(event.b64_json), (letter) => letter.charCodeAt(0));
      yield { ...event, blob: new Blob([bytes], { type: "image/png" }) };
    }
  }
}
