// A mask painted over a photo, with a pointer or with the arrow keys. Places are fractions of the photo's sides.

const LONGEST_SIDE = 1024;
const COLOUR = [255, 46, 136];
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Brush {
  // Each is a stroke, a clearing, or a mask's file with its pixels.
  history = [];
  stroke = null;
  at = [0.5, 0.5];

  constructor(canvas, cursor, size, eraser, onChange) {
    Object.assign(this, { canvas, cursor, size, eraser, onChange });
    this.pen = canvas.getContext("2d", { willReadFrequently: true });
    const place = (event) => [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
    canvas.onpointerdown = (event) => {
      if (!event.isPrimary) return this.abandon(); // A second finger makes it a pinch.
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.begin(place(event));
    };
    canvas.onpointermove = (event) => event.isPrimary && this.move(place(event));
    canvas.onpointerup = () => this.finish();
    canvas.onpointercancel = () => this.abandon();
    canvas.onfocus = size.oninput = () => this.move(this.at);
    canvas.onkeydown = (event) => this.press(event);
  }

  press(event) {
    if (event.key === "z" && (event.ctrlKey || event.metaKey)) return this.undo();
    const step = event.key === " " ? [0, 0] : ARROWS[event.key];
    if (!step) return;
    event.preventDefault();
    if (event.shiftKey || event.key === " ") this.begin(this.at);
    this.move(this.at.map((value, axis) => Math.min(1, Math.max(0, value + step[axis] / 25))));
    this.finish();
  }

  // Starts afresh on a photo, from a white-on-black mask if there is one.
  async fit(photo, file) {
    const scale = LONGEST_SIDE / Math.max(photo.naturalWidth, photo.naturalHeight);
    this.canvas.width = Math.ceil(photo.naturalWidth * scale);
    this.canvas.height = Math.ceil(photo.naturalHeight * scale);
    this.history = [];
    if (file) await this.load(file);
  }

  // Puts a white-on-black mask in the place of what is painted.
  async load(file) {
    const bitmap = await createImageBitmap(file);
    this.pen.globalCompositeOperation = "copy";
    this.pen.drawImage(bitmap, 0, 0, this.canvas.width, this.canvas.height);
    const pixels = this.pixels();
    // Each pixel takes the brush's colour, and is as opaque as it was white.
    for (let at = 0; at < pixels.data.length; at += 4) pixels.data.set([...COLOUR, pixels.data[at]], at);
    this.history.push({ file, pixels });
    this.repaint();
  }

  begin(at) {
    this.stroke = { points: [at], width: this.size.value / 100, erases: this.eraser.checked };
    this.history.push(this.stroke);
    this.move(at);
  }

  move(to) {
    this.at = to;
    Object.assign(this.cursor.style, { left: `${100 * to[0]}%`, top: `${100 * to[1]}%`, width: `${this.size.value}%` });
    if (!this.stroke) return;
    this.stroke.points.push(to);
    this.paint({ ...this.stroke, points: this.stroke.points.slice(-2) });
  }

  finish() {
    if (this.stroke) this.onChange();
    this.stroke = null;
  }

  abandon() {
    if (this.stroke) this.undo();
  }

  undo() {
    this.stroke = null;
    this.history.pop();
    this.repaint();
    this.onChange();
  }

  clear() {
    this.history.push({ clears: true });
    this.repaint();
    this.onChange();
  }

  repaint() {
    for (const entry of [{ clears: true }, ...this.history]) {
      if (entry.clears) this.pen.clearRect(0, 0, this.canvas.width, this.canvas.height);
      else if (entry.pixels) this.pen.putImageData(entry.pixels, 0, 0);
      else this.paint(entry);
    }
  }

  paint({ points, width, erases }) {
    const { pen, canvas } = this;
    pen.strokeStyle = `rgb(${COLOUR.join(" ")})`;
    Object.assign(pen, { lineCap: "round", lineJoin: "round", lineWidth: width * canvas.width });
    pen.globalCompositeOperation = erases ? "destination-out" : "source-over";
    pen.beginPath();
    // A line of no length would draw nothing.
    points.forEach(([x, y], index) => pen.lineTo(x * canvas.width + (index ? 0.01 : 0), y * canvas.height));
    pen.stroke();
  }

  pixels() {
    return this.pen.getImageData(0, 0, this.canvas.width, this.canvas.height);
  }

  // Returns it white on black, or nothing if nothing is painted. A mask that came from a file is that very file.
  async mask() {
    if (!this.history.length) return undefined;
    if (this.history.at(-1).file) return this.history.at(-1).file;
    const pixels = this.pixels();
    const words = new Uint32Array(pixels.data.buffer);
    // A pixel's last byte is its alpha, so the top bit says that it is more than half opaque.
    const isPainted = (word) => word >>> 31;
    if (!words.some(isPainted)) return undefined;
    words.forEach((word, at) => (words[at] = isPainted(word) ? 0xffffffff : 0xff000000));
    const plain = new OffscreenCanvas(pixels.width, pixels.height);
    plain.getContext("2d").putImageData(pixels, 0, 0);
    return plain.convertToBlob();
  }
}
