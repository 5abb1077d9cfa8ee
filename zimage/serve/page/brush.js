// A mask painted over a photo, with a pointer or with the arrow keys. Places are fractions of the photo's sides.

const LONGEST_SIDE = 1024;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export class Brush {
  painted = false;
  at = [0.5, 0.5];

  constructor(canvas, cursor, size) {
    Object.assign(this, { canvas, cursor, size, pen: canvas.getContext("2d") });
    const place = (event) => [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.at = place(event);
      this.move(this.at, true);
    };
    canvas.onpointermove = (event) => event.buttons && this.move(place(event), true);
    canvas.onfocus = () => this.move(this.at, false);
    canvas.onkeydown = (event) => {
      const step = event.key === " " ? [0, 0] : ARROWS[event.key];
      if (!step) return;
      event.preventDefault();
      const to = this.at.map((value, axis) => Math.min(1, Math.max(0, value + step[axis] / 25)));
      this.move(to, event.shiftKey || event.key === " ");
    };
  }

  // Also clears it.
  fit(photo) {
    const scale = LONGEST_SIDE / Math.max(photo.naturalWidth, photo.naturalHeight);
    this.canvas.width = Math.ceil(photo.naturalWidth * scale);
    this.canvas.height = Math.ceil(photo.naturalHeight * scale);
    this.painted = false;
  }

  move(to, paints) {
    const { pen, canvas } = this;
    if (paints) {
      Object.assign(pen, { strokeStyle: "#ff2e88", lineCap: "round", lineWidth: (this.size.value * canvas.width) / 100 });
      pen.beginPath();
      pen.moveTo(this.at[0] * canvas.width, this.at[1] * canvas.height);
      pen.lineTo(to[0] * canvas.width + 0.01, to[1] * canvas.height);
      pen.stroke();
      this.painted = true;
    }
    this.at = to;
    Object.assign(this.cursor.style, { left: `${100 * to[0]}%`, top: `${100 * to[1]}%`, width: `${this.size.value}%` });
  }

  // For the API, in which what is transparent is repainted.
  async mask() {
    if (!this.painted) return undefined;
    const inverse = new OffscreenCanvas(this.canvas.width, this.canvas.height);
    const pen = inverse.getContext("2d");
    pen.fillRect(0, 0, inverse.width, inverse.height);
    pen.globalCompositeOperation = "destination-out";
    pen.drawImage(this.canvas, 0, 0);
    return inverse.convertToBlob();
  }
}
