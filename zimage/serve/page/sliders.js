// A slider moves the text box that follows it. The box holds the setting, and may be empty or past the slider's ends.

const sliders = () => [...document.querySelectorAll(".slider [type=range]:has(+ input)")];

// An empty box shows its default as its placeholder.
export function placeSliders() {
  for (const slider of sliders()) {
    const box = slider.nextElementSibling;
    const value = parseFloat((box.value || box.placeholder).replace(",", "."));
    if (!Number.isNaN(value)) slider.value = value;
  }
}

// It runs in the capture phase, so the box is filled before the form hears of the change.
document.addEventListener("input", ({ target }) => {
  if (sliders().includes(target)) target.nextElementSibling.value = target.value;
}, true);
