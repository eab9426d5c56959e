// An interactive wafer map on a canvas. The lot report inlines this script, and the review page loads it.
"use strict";

const MAX_MAP_ZOOM = 5000;
const MIN_MAP_DRAG_PIXELS = 4;

// Decodes the output of `encode_array_base64` into a typed array.
function unpack(base64Text, ArrayType) {
  const binaryText = atob(base64Text);
  const bytes = new Uint8Array(binaryText.length);
  for (let i = 0; i < binaryText.length; i++) bytes[i] = binaryText.charCodeAt(i);
  return new ArrayType(bytes.buffer);
}

// Draws a wafer on a square canvas. Wafer coordinates are in micrometres from the wafer center, with y pointing up.
// With `onSelect`, the map supports zooming and panning, and a click calls `onSelect({ layer, index })`, or
// `onSelect(null)` if no defect is near.
class WaferMap {
  showsHeatMap = false;
  selection = null; // the { layer, index } to highlight
  maxCellCount = 0; // the highest defect count in the last heat map

  #canvas;
  #layout = null;
  #dies = null; // column, row, column, row, ...
  #layers = [];
  #zoom = 1;
  #center = [0, 0];
  #drag = null;
  #frameRequest = null;

  constructor(canvas, onSelect) {
    this.#canvas = canvas;
    if (!onSelect) return;
    canvas.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    canvas.addEventListener("pointerdown", (event) => this.#startDrag(event));
    canvas.addEventListener("pointermove", (event) => this.#continueDrag(event));
    canvas.addEventListener("click", (event) => {
      if (!this.#drag?.hasMoved) onSelect(this.#findNearestDefect(this.#getWaferPosition(event)));
    });
    canvas.addEventListener("dblclick", () => this.#resetView());
  }

  // `layout` is the output of `serialize_wafer_layout`. Each layer has `positions` (x, y, x, y, ...) and
  // `colourOf(index)`, which returns null for a hidden defect.
  show(layout, layers) {
    this.#layout = layout;
    this.#layers = layers;
    this.#dies = unpack(layout.dies, Int32Array);
    this.draw();
  }

  // Draws at most once per animation frame.
  scheduleDraw() {
    this.#frameRequest ??= requestAnimationFrame(() => {
      this.#frameRequest = null;
      this.draw();
    });
  }

  draw() {
    const side = Math.round((this.#canvas.clientWidth || 300) * devicePixelRatio);
    this.#canvas.width = side;
    this.#canvas.height = side;
    const context = this.#canvas.getContext("2d");
    const scale = this.#scale;
    const viewport = {
      side,
      scale,
      toCanvasX: (x) => side / 2 + (x - this.#center[0]) * scale,
      toCanvasY: (y) => side / 2 - (y - this.#center[1]) * scale,
    };
    const outline = this.#createOutlinePath(viewport);
    context.fillStyle = "#e9edf1";
    context.fill(outline);

    context.save();
    context.clip(outline);
    if (this.#layout.pitch) this.#drawDies(context, viewport);
    if (this.showsHeatMap) this.#drawHeatMap(context, viewport);
    context.restore();

    context.strokeStyle = "#5b6875";
    context.lineWidth = devicePixelRatio;
    context.stroke(outline);
    if (!this.showsHeatMap) this.#drawDefects(context, viewport);
    if (this.selection && this.#layers.includes(this.selection.layer)) this.#drawSelection(context, viewport);
  }

  // Canvas pixels per micrometre.
  get #scale() {
    return this.#zoom * this.#canvas.width / (2.06 * this.#layout.radius);
  }

  #handleWheel(event) {
    if (this.#zoom === 1 && event.deltaY > 0) return; // fully zoomed out, so the page scrolls instead
    event.preventDefault();
    const anchor = this.#getWaferPosition(event);
    this.#zoom = Math.min(MAX_MAP_ZOOM, Math.max(1, this.#zoom * Math.exp(-event.deltaY / 400)));
    if (this.#zoom === 1) this.#resetView();
    else this.#panToPointer(anchor, event);
  }

  #startDrag(event) {
    this.#drag = { anchor: this.#getWaferPosition(event), x: event.clientX, y: event.clientY, hasMoved: false };
  }

  #continueDrag(event) {
    const drag = this.#drag;
    if (!drag || !event.buttons || this.#zoom === 1) return;
    drag.hasMoved ||= Math.hypot(event.clientX - drag.x, event.clientY - drag.y) > MIN_MAP_DRAG_PIXELS;
    this.#panToPointer(drag.anchor, event);
  }

  // Pans so that the wafer position `anchor` is under the pointer.
  #panToPointer(anchor, event) {
    const pointer = this.#getWaferPosition(event);
    this.#center = this.#center.map((value, axis) => value + anchor[axis] - pointer[axis]);
    this.scheduleDraw();
  }

  #resetView() {
    this.#zoom = 1;
    this.#center = [0, 0];
    this.scheduleDraw();
  }

  #getWaferPosition(event) {
    const bounds = this.#canvas.getBoundingClientRect();
    const visibleWidth = this.#canvas.width / this.#scale;
    const offsetX = (event.clientX - bounds.left) / bounds.width - 0.5;
    const offsetY = (event.clientY - bounds.top) / bounds.height - 0.5;
    return [this.#center[0] + offsetX * visibleWidth, this.#center[1] - offsetY * visibleWidth];
  }

  // Skips hidden defects, and those without a position (NaN).
  #forEachVisibleDefect(callback) {
    for (const layer of this.#layers) {
      for (let index = 0; 2 * index < layer.positions.length; index++) {
        const x = layer.positions[2 * index];
        const y = layer.positions[2 * index + 1];
        const color = layer.colourOf(index);
        if (color && !Number.isNaN(x) && !Number.isNaN(y)) callback(x, y, color, layer, index);
      }
    }
  }

  // Searches within 1/40 of the canvas width.
  #findNearestDefect([targetX, targetY]) {
    let nearestDefect = null;
    let minSquaredDistance = (this.#canvas.width / 40 / this.#scale) ** 2;
    this.#forEachVisibleDefect((x, y, _color, layer, index) => {
      const squaredDistance = (x - targetX) ** 2 + (y - targetY) ** 2;
      if (squaredDistance < minSquaredDistance) {
        minSquaredDistance = squaredDistance;
        nearestDefect = { layer, index };
      }
    });
    return nearestDefect;
  }

  // Returns the wafer edge with its flat or notch, which is at the bottom by default.
  #createOutlinePath({ scale, toCanvasX, toCanvasY }) {
    const x = toCanvasX(0);
    const y = toCanvasY(0);
    const radius = this.#layout.radius * scale;
    const quarterTurns = { RIGHT: 0, LEFT: 2, UP: 3 }[this.#layout.side] ?? 1;
    const markAngle = Math.PI / 2 * quarterTurns;
    const hasFlat = this.#layout.mark === "FLAT";
    const halfMarkAngle = hasFlat ? 0.33 : 0.035;
    const path = new Path2D();
    path.arc(x, y, radius, markAngle + halfMarkAngle, markAngle - halfMarkAngle + 2 * Math.PI);
    if (!hasFlat) path.lineTo(x + 0.955 * radius * Math.cos(markAngle), y + 0.955 * radius * Math.sin(markAngle));
    path.closePath();
    return path;
  }

  #drawDies(context, { scale, toCanvasX, toCanvasY }) {
    const { pitch, corner } = this.#layout;
    const width = pitch[0] * scale;
    const height = pitch[1] * scale;
    const gap = Math.min(width, height) > 3 ? 1 : 0;
    context.fillStyle = "#fff";
    for (let i = 0; i < this.#dies.length; i += 2) {
      const left = toCanvasX(this.#dies[i] * pitch[0] + corner[0]);
      const top = toCanvasY((this.#dies[i + 1] + 1) * pitch[1] + corner[1]);
      context.fillRect(left, top, width - gap, height - gap);
    }
  }

  #drawDefects(context, { side, toCanvasX, toCanvasY }) {
    const pointsByColor = new Map();
    let visibleCount = 0;
    this.#forEachVisibleDefect((x, y, color) => {
      const canvasX = toCanvasX(x);
      const canvasY = toCanvasY(y);
      if (canvasX < 0 || canvasY < 0 || canvasX > side || canvasY > side) return;
      if (!pointsByColor.has(color)) pointsByColor.set(color, []);
      pointsByColor.get(color).push(canvasX, canvasY);
      visibleCount++;
    });
    const radius = Math.max(0.6, Math.min(side / 170, side / 3.5 / Math.sqrt(visibleCount)));
    // Frequent classes are drawn first, so that they do not cover rare ones.
    const colorGroups = [...pointsByColor].sort((a, b) => b[1].length - a[1].length);
    for (const [color, points] of colorGroups) {
      context.fillStyle = color;
      for (let i = 0; i < points.length; i += 2) {
        if (radius < 1.5) {
          context.fillRect(points[i] - radius, points[i + 1] - radius, 2 * radius, 2 * radius);
        } else {
          context.beginPath();
          context.arc(points[i], points[i + 1], radius, 0, 2 * Math.PI);
          context.fill();
        }
      }
    }
  }

  // A cell is a die, or a square of radius / 20 if the die pitch is unknown or too large.
  #drawHeatMap(context, { scale, toCanvasX, toCanvasY }) {
    const { radius, pitch, corner } = this.#layout;
    const [width, height] = pitch && Math.max(...pitch) < radius / 4 ? pitch : [radius / 20, radius / 20];
    // Column and row are packed into one numeric key. The offset makes both non-negative.
    const indexOffset = 2 ** 20;
    const keyStride = 2 * indexOffset;
    const countsByKey = new Map();
    this.maxCellCount = 0;
    this.#forEachVisibleDefect((x, y) => {
      const column = Math.floor((x - corner[0]) / width);
      const row = Math.floor((y - corner[1]) / height);
      const key = (column + indexOffset) * keyStride + row + indexOffset;
      const count = (countsByKey.get(key) ?? 0) + 1;
      countsByKey.set(key, count);
      this.maxCellCount = Math.max(this.maxCellCount, count);
    });
    for (const [key, count] of countsByKey) {
      const column = Math.floor(key / keyStride) - indexOffset;
      const row = key % keyStride - indexOffset;
      const intensity = Math.sqrt(count / this.maxCellCount);
      const left = toCanvasX(column * width + corner[0]);
      const top = toCanvasY((row + 1) * height + corner[1]);
      context.fillStyle = `hsl(${48 - 48 * intensity} 90% ${92 - 56 * intensity}%)`;
      context.fillRect(left, top, width * scale, height * scale);
    }
  }

  #drawSelection(context, { toCanvasX, toCanvasY }) {
    const { layer, index } = this.selection;
    const [x, y] = layer.positions.slice(2 * index, 2 * index + 2);
    context.beginPath();
    context.arc(toCanvasX(x), toCanvasY(y), 9 * devicePixelRatio, 0, 2 * Math.PI);
    context.strokeStyle = "#c8372d";
    context.lineWidth = 2 * devicePixelRatio;
    context.stroke();
  }
}
