// Users' and the server's words reach the page only as text, never as markup.

export const $ = (id) => document.getElementById(id);
export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);

export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function show(image, blob) {
  URL.revokeObjectURL(image.src);
  if (blob) image.src = URL.createObjectURL(blob);
  else image.removeAttribute("src");
}

export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);
