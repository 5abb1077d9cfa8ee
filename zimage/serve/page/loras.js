// The form's list of LoRAs, each with its strength and its trigger words.

import { $, fromTemplate } from "./dom.js";

// By the LoRA's name.
const rows = new Map();

function addToPrompt(words) {
  const { prompt } = $("form").elements;
  if (prompt.value.includes(words)) return;
  prompt.value = prompt.value.trim() ? `${prompt.value.trimEnd()}, ${words}` : words;
  prompt.dispatchEvent(new Event("input", { bubbles: true }));
}

function rowOf(name) {
  if (rows.has(name)) return rows.get(name);
  const element = fromTemplate("lora");
  const [checkbox, slider, strength] = element.querySelectorAll("input");
  const trigger = element.querySelector(".trigger");
  element.querySelector("span").textContent = name;
  slider.ariaLabel = `Slider for ${name}`;
  strength.ariaLabel = `Strength of ${name}`;
  trigger.onclick = () => addToPrompt(trigger.textContent);
  $("lora-list").append(element);
  $("loras").hidden = false;
  rows.set(name, { checkbox, strength, trigger });
  return rows.get(name);
}

export function listLoras(loras) {
  for (const { name, trigger_words } of loras) rowOf(name).trigger.textContent = trigger_words;
}

export function readLoras() {
  const chosen = [...rows].filter(([, row]) => row.checkbox.checked);
  return chosen.map(([name, row]) => ({ name, strength: row.strength.value.trim() || "1" }));
}

// A LoRA that the server lacks is listed too, so that drawing without it is the user's choice.
export function writeLoras(loras) {
  for (const row of rows.values()) {
    row.checkbox.checked = false;
    row.strength.value = "";
  }
  for (const { name, strength } of loras) {
    rowOf(name).checkbox.checked = true;
    rowOf(name).strength.value = strength;
  }
}
