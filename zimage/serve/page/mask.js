// What is painted over a photo, with its history. Places and widths are fractions of the photo's sides.

import { pngOf } from "./api.js";
import { make } from "./dom.js";

const LONGEST_SIDE = 1024;
const COLOUR = [255, 46, 136];
// A pixel's last byte is its alpha, so the top bit says that it is more than half opaque.
const isPainted = (word) => word >>> 31;

export class Mask {
  // Each step is a stroke, a clearing, or a white-on-black file. They are plain data, so a browser can store them.
  done = [];
  undone = [];
  #pixelsOfFiles = new WeakMap();

  constructor(canvas) {
    this.canvas = canvas;
    this.pen = canvas.getContext("2d", { willReadFrequently: true });
  }

  // Starts on a photo of this size, from an earlier history if there is one.
  async reset(width, height, { done = [], undone = [] } = {}) {
    const scale = LONGEST_SIDE / Math.max(width, height);
    this.canvas.width = Math.ceil(width * scale);
    this.canvas.height = Math.ceil(height * scale);
    for (const { file } of [...done, ...undone]) if (file) await this.#read(file);
    this.done = [...done];
    this.undone = [...undone];
    this.#repaint();
  }

  get history() {
    return { done: [...this.done], undone: [...this.undone] };
  }

  // Puts a white-on-black file in the place of what is painted.
  async load(file) {
    await this.#read(file);
    this.#add({ file });
  }

  clear() {
    this.#add({ clears: true });
  }

  beginStroke(at, width, erases) {
    this.done.push({ points: [at], width, erases });
    this.extendStroke(at);
  }

  extendStroke(to) {
    const stroke = this.done.at(-1);
    stroke.points.push(to);
    this.#paint({ ...stroke, points: stroke.points.slice(-2) });
  }

  // It is painted again in one piece, so that it is the same after an undo or a reload.
  endStroke() {
    this.#add(this.done.pop());
  }

  dropStroke() {
    this.done.pop();
    this.#repaint();
  }

  undo() {
    this.undone.push(...this.done.splice(-1));
    this.#repaint();
  }

  redo() {
    this.done.push(...this.undone.splice(-1));
    this.#repaint();
  }

  isEmpty() {
    if (this.done.at(-1)?.file) return false;
    return !this.done.length || !new Uint32Array(this.#pixels().data.buffer).some(isPainted);
  }

  // Returns it white on black, or nothing if nothing is painted. A mask that came from a file is that very file.
  file() {
    if (this.isEmpty()) return undefined;
    if (this.done.at(-1).file) return this.done.at(-1).file;
    const pixels = this.#pixels();
    const words = new Uint32Array(pixels.data.buffer);
    for (let at = 0; at < words.length; at++) words[at] = isPainted(words[at]) ? 0xffffffff : 0xff000000;
    const plain = make("canvas", { width: pixels.width, height: pixels.height });
    plain.getContext("2d").putImageData(pixels, 0, 0);
    // Chromium makes a blob only while it is idle, which can take a second. A data URL is made at once.
    return pngOf(plain.toDataURL().split(",")[1]);
  }

  #add(step) {
    this.done.push(step);
    this.undone = [];
    this.#repaint();
  }

  async #read(file) {
    const { width, height } = this.canvas;
    const pen = new OffscreenCanvas(width, height).getContext("2d");
    pen.drawImage(await createImageBitmap(file), 0, 0, width, height);
    const pixels = pen.getImageData(0, 0, width, height);
    // Each pixel takes the brush's colour, and is as opaque as it was white.
    for (let at = 0; at < pixels.data.length; at += 4) {
      pixels.data[at + 3] = pixels.data[at];
      pixels.data.set(COLOUR, at);
    }
    this.#pixelsOfFiles.set(file, pixels);
  }

  #repaint() {
    for (const step of [{ clears: true }, ...this.done]) {
      if (step.clears) this.pen.clearRect(0, 0, this.canvas.width, this.canvas.height);
      else if (step.file) this.pen.putImageData(this.#pixelsOfFiles.get(step.file), 0, 0);
      else this.#paint(step);
    }
  }

  #paint({ points, width, erases }) {
    const { pen, canvas } = this;
    pen.strokeStyle = `rgb(${COLOUR.join(" ")})`;
    Object.assign(pen, { lineCap: "round", lineJoin: "round", lineWidth: width * canvas.width });
    pen.globalCompositeOperation = erases ? "destination-out" : "source-over";
    pen.beginPath();
    // A line of no length would draw nothing.
    points.forEach(([x, y], index) => pen.lineTo(x * canvas.width + (index ? 0.01 : 0), y * canvas.height));
    pen.stroke();
  }

  #pixels() {
    return this.pen.getImageData(0, 0, this.canvas.width, this.canvas.height);
  }
}
