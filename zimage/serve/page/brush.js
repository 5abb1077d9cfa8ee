// Paints a mask with a pointer or with the arrow keys.

import { $ } from "./dom.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ARROW_STEPS_A_SIDE = 25;

// `onMove` is called while a stroke grows, and `onChange` once the mask has changed.
export function attachBrush(mask, onMove, onChange) {
  const { canvas } = mask;
  const place = (event) => [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
  let at = [0.5, 0.5];
  let paintingPointer = null;

  function moveCursor(to) {
    at = to;
    Object.assign($("cursor").style, { left: `${100 * at[0]}%`, top: `${100 * at[1]}%`, width: `${$("brush").value}%` });
  }

  const beginStroke = () => mask.beginStroke(at, $("brush").value / 100, $("eraser").checked);

  function lift(isKept) {
    if (paintingPointer === null) return;
    paintingPointer = null;
    if (isKept) mask.endStroke();
    else mask.dropStroke();
    onChange();
  }

  function step(action) {
    lift(true);
    mask[action]();
    onChange();
  }

  canvas.onpointerdown = (event) => {
    if (!event.isPrimary || event.button !== 0) return;
    canvas.setPointerCapture(event.pointerId);
    paintingPointer = event.pointerId;
    moveCursor(place(event));
    beginStroke();
  };
  canvas.onpointermove = (event) => {
    if (event.isPrimary) moveCursor(place(event));
    if (event.pointerId !== paintingPointer) return;
    mask.extendStroke(at);
    onMove();
  };
  canvas.onpointerup = () => lift(true);
  canvas.onpointercancel = () => lift(false);
  // A second finger makes it a pinch, wherever that finger lands.
  document.addEventListener("pointerdown", (event) => {
    if (!event.isPrimary) lift(false);
  });

  canvas.onkeydown = (event) => {
    const letter = (event.ctrlKey || event.metaKey) && event.key.toLowerCase();
    if (letter === "z" || letter === "y") {
      event.preventDefault(); // The browser would also undo the last typing in the prompt.
      return step(letter === "y" || event.shiftKey ? "redo" : "undo");
    }
    const direction = event.key === " " ? [0, 0] : ARROWS[event.key];
    if (!direction) return;
    event.preventDefault();
    const paints = event.shiftKey || event.key === " ";
    if (paints) beginStroke();
    moveCursor(at.map((value, axis) => Math.min(1, Math.max(0, value + direction[axis] / ARROW_STEPS_A_SIDE))));
    if (!paints) return;
    mask.extendStroke(at);
    step("endStroke");
  };
  canvas.onfocus = $("brush").oninput = () => moveCursor(at);
  for (const action of ["undo", "redo", "clear"]) $(action).onclick = () => step(action);
}
