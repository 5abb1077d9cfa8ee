// What the page says of a picture.

export const titleOf = (entry) => entry.settings?.fields.prompt ?? entry.name;

export function describe({ size, settings }) {
  const { fields = {}, loras = [], sources = {} } = settings ?? {};
  // A photo that was only enlarged has a strength of 0, which tells the user nothing.
  const isOnlyEnlarged = fields.hires && fields.strength === "0";
  const kind = fields.outpaint ? "extended" : sources.mask ? "repainted" : "edited";
  return [
    size.join("×"),
    fields.hires && `enlarged ×${fields.hires}`,
    fields.strength && !isOnlyEnlarged && `${kind} at strength ${fields.strength}`,
    fields.seed && `seed ${fields.seed}`,
    fields.steps && `steps ${fields.steps}`,
    fields.sampler,
    fields.variation && `variation ${fields.variation}`,
    fields.cfg_scale > 1 && `CFG ${fields.cfg_scale}`,
    ...loras.map(({ name, strength }) => `${name} ${strength}`),
  ].filter(Boolean).join(" · ");
}

export function downloadName(entry) {
  const { prompt = "", seed = "" } = entry.settings?.fields ?? {};
  const words = prompt.toLowerCase().match(/[\p{L}\p{N}]+/gu)?.join("-").slice(0, 40);
  // The microseconds in the gallery's name keep two pictures of one prompt and seed apart.
  const microseconds = entry.name.slice(16, 22);
  return words && entry.has_metadata ? `${words}-${seed}-${microseconds}.png` : entry.name;
}
