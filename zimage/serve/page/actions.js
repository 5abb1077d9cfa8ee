// What can be done with a saved picture, from its card or from the large view.

import { blob, call, json, pathOf } from "./api.js";
import { downloadName } from "./captions.js";
import { $, make } from "./dom.js";
import { edit, reuse, sourcesOf } from "./filling.js";
import { randomSeed, readSettings, server } from "./form.js";
import { guarded, notify, offerUndo } from "./messages.js";
import { enqueue } from "./queue.js";

const VARIATION = "0.2";

const ACTIONS = {
  reuse(entry) {
    $("viewer").close();
    return reuse(entry.settings);
  },
  edit(entry) {
    $("viewer").close();
    return edit(() => blob(pathOf(entry)), entry.settings?.fields.prompt);
  },
  async vary({ settings }) {
    $("viewer").close();
    const fields = { variation: VARIATION, ...settings.fields, variation_seed: randomSeed() };
    await enqueue({ fields, loras: settings.loras, files: await sourcesOf(settings) });
  },
  async enlarge(entry) {
    $("viewer").close();
    const { fields: { prompt, tags_as_words }, loras } = entry.settings ?? readSettings();
    const fields = { prompt, tags_as_words, hires: "2", hires_strength: server.is_demo ? "0" : undefined };
    await enqueue({ fields, loras, files: { image: await blob(pathOf(entry)) } });
    if (server.is_demo) notify(["The demo model can draw at only one size, so it enlarges a picture without refining it."]);
  },
  async download(entry) {
    const link = make("a", { href: URL.createObjectURL(await blob(pathOf(entry))), download: downloadName(entry) });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  },
  favourite: (entry) => call(`${pathOf(entry)}/favourite?favourite=${!entry.favourite}`, { method: "PUT" }),
  async delete(entry) {
    // The server answers with the picture's name in the trash, which differs if that name was taken.
    const inTrash = await json(pathOf(entry), { method: "DELETE" });
    offerUndo("Picture deleted.", "Undo delete", () => call(`${pathOf(inTrash)}/restore`, { method: "POST" }));
  },
};

// Makes a bar's buttons act on this picture. They stay the same elements, so they keep the focus.
export function bindActions(bar, entry) {
  for (const button of bar.children) {
    const { action } = button.dataset;
    button.onclick = guarded(() => ACTIONS[action](entry));
    button.hidden = !entry.settings && ["reuse", "vary"].includes(action);
    if (action === "favourite") button.ariaPressed = entry.favourite;
  }
}
