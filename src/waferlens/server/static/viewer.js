// The single-item viewer: zooming, image layers and box editing. Each edit is saved as a decision.
import {
  clampValue,
  createElement,
  createMutedText,
  createTable,
  enqueueAction,
  formatTimestamp,
  getClassColor,
  getClassTitle,
  getElement,
  getJson,
  isPressed,
  listDefectClasses,
  postJson,
  serverState,
  setPressed,
  togglePressed,
} from "./page.js";

// A larger image is downscaled to this side length, and its visible region is then loaded at a higher resolution.
const MAX_IMAGE_SIDE = 2048;
const DETAIL_DEBOUNCE_MS = 200;
const MIN_VIEW_WIDTH = 16; // image pixels
const MIN_DRAG_DISTANCE = 4; // screen pixels
const MAX_LISTED_PROBABILITIES = 4;

const canvas = getElement("canvas");
let item = null; // the response of GET /api/items/{id}, or null while the viewer is closed
let imageIndex = 0;
let selectedBoxIndex = null;
let viewBox = [0, 0, 1, 1]; // x, y, width and height, in image pixels
let drag = null;
let isEdited = false;
let detailTimer;

export function isOpen() {
  return item !== null;
}

export function getOpenItemId() {
  return item?.id;
}

export function hasSelectedBox() {
  return selectedBoxIndex !== null;
}

// Whether the boxes of the most recently opened item have been edited.
export function hasSavedEdits() {
  return isEdited;
}

export async function openItem(itemId) {
  const isNewItem = item?.id !== itemId;
  item = await getJson(`items/${itemId}`);
  if (isNewItem) {
    imageIndex = item.shown;
    selectedBoxIndex = null;
    isEdited = false;
  }
  if (selectedBoxIndex >= item.boxes.length) selectedBoxIndex = null;
  getElement("viewer").hidden = false;
  getElement("gallery-pane").hidden = true;
  renderImage({ resetZoom: isNewItem });
}

export function closeItem() {
  item = null;
  selectedBoxIndex = null;
  getElement("viewer").hidden = true;
  getElement("gallery-pane").hidden = false;
}

export function toggleLayer(buttonId) {
  if (getElement(buttonId).disabled) return;
  togglePressed(buttonId);
  // The heat map and the reference are mutually exclusive.
  if (buttonId === "heat") setPressed("reference", false);
  if (buttonId === "reference") setPressed("heat", false);
  renderImage({ resetZoom: false });
}

export function showNextImage() {
  imageIndex = (imageIndex + 1) % item.images.length;
  renderImage({ resetZoom: true });
}

export function relabelSelectedBox(label) {
  return saveBoxes(item.boxes.map((box, index) => (index === selectedBoxIndex ? { ...box, label } : box)));
}

export async function deleteSelectedBox() {
  if (!hasSelectedBox()) return;
  const remainingBoxes = item.boxes.toSpliced(selectedBoxIndex, 1);
  selectedBoxIndex = null;
  await saveBoxes(remainingBoxes);
}

async function saveBoxes(boxes) {
  try {
    await postJson("decisions", { items: [item.id], boxes });
    isEdited = true;
  } finally {
    await openItem(item.id); // also discards the local changes if the server rejected them
  }
}

function getCurrentImage() {
  return item.images[imageIndex];
}

// The boxes belong to the image `item.shown`. An unreadable image has no width.
function canEditBoxes() {
  return imageIndex === item.shown && isPressed("overlay") && Boolean(getCurrentImage().width);
}

function getActiveLayer() {
  const { layers } = getCurrentImage();
  if (isPressed("reference") && layers.includes("reference")) return "reference";
  if (isPressed("heat") && layers.includes("heat")) return "heat";
  if (isPressed("overlay") && layers.includes("outline")) return "outline";
  return "image";
}

// `region` is [x1, y1, x2, y2], or empty for the whole image.
function buildImageUrl(region = []) {
  const query = new URLSearchParams({
    version: serverState.start,
    image: imageIndex,
    layer: getActiveLayer(),
    side: MAX_IMAGE_SIDE,
  });
  for (const coordinate of region) query.append("region", coordinate);
  return `/api/items/${item.id}/picture?${query}`;
}

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

function createSvgElement(tag, attributes) {
  const element = document.createElementNS(canvas.namespaceURI, tag);
  setAttributes(element, attributes);
  return element;
}

function toImagePoint(clientX, clientY) {
  return new DOMPoint(clientX, clientY).matrixTransform(canvas.getScreenCTM().inverse());
}

function renderImage({ resetZoom }) {
  const { width, height, layers } = getCurrentImage();
  getElement("heat").disabled = !layers.includes("heat");
  getElement("reference").disabled = !layers.includes("reference");
  getElement("other-image").hidden = item.images.length < 2;
  setAttributes(getElement("whole"), { href: width ? buildImageUrl() : "", width: width ?? 0, height: height ?? 0 });
  getElement("detail").setAttribute("width", 0);
  setViewBox(resetZoom ? [0, 0, width ?? 1, height ?? 1] : viewBox);
  renderDetailsPanel();
}

function setViewBox(newViewBox) {
  viewBox = newViewBox;
  canvas.setAttribute("viewBox", viewBox.join(" "));
  renderBoxes();
  clearTimeout(detailTimer);
  const { width, height } = getCurrentImage();
  if (Math.max(width, height) > MAX_IMAGE_SIDE) detailTimer = setTimeout(loadVisibleRegion, DETAIL_DEBOUNCE_MS);
}

function loadVisibleRegion() {
  if (!isOpen()) return;
  const { width, height } = getCurrentImage();
  const canvasRect = canvas.getBoundingClientRect();
  const topLeft = toImagePoint(canvasRect.left, canvasRect.top);
  const bottomRight = toImagePoint(canvasRect.right, canvasRect.bottom);
  const x1 = Math.round(clampValue(topLeft.x, 0, width));
  const y1 = Math.round(clampValue(topLeft.y, 0, height));
  const x2 = Math.round(clampValue(bottomRight.x, 0, width));
  const y2 = Math.round(clampValue(bottomRight.y, 0, height));
  if (x2 <= x1 || y2 <= y1) return;
  const href = buildImageUrl([x1, y1, x2, y2]);
  setAttributes(getElement("detail"), { href, x: x1, y: y1, width: x2 - x1, height: y2 - y1 });
}

function renderBoxes() {
  const boxes = canEditBoxes() ? item.boxes : [];
  getElement("boxes").replaceChildren(...boxes.flatMap(createBoxElements));
}

function createBoxElements({ label, unsure, box }, boxIndex) {
  const [x1, y1, x2, y2] = box;
  const color = getClassColor(label);
  const isSelected = boxIndex === selectedBoxIndex;
  const screenPixel = 1 / canvas.getScreenCTM().a; // in image pixels, so that text and handles do not scale with zoom
  const rectangle = createSvgElement("rect", {
    x: x1,
    y: y1,
    width: x2 - x1,
    height: y2 - y1,
    stroke: color,
    "stroke-dasharray": unsure ? "6 4" : "none",
    class: isSelected ? "selected" : "",
    "data-box": boxIndex,
  });
  const hasSpaceAbove = y1 > 20 * screenPixel;
  const textY = hasSpaceAbove ? y1 - 6 * screenPixel : y2 + 16 * screenPixel;
  const text = createSvgElement("text", { x: x1, y: textY, "font-size": 13 * screenPixel, fill: color });
  text.textContent = label;
  if (!isSelected) return [rectangle, text];

  const handleAttributes = { r: 5 * screenPixel, "data-box": boxIndex };
  return [
    rectangle,
    text,
    createSvgElement("circle", { ...handleAttributes, cx: x1, cy: y1, "data-corner": "top-left" }),
    createSvgElement("circle", { ...handleAttributes, cx: x2, cy: y2, "data-corner": "bottom-right" }),
  ];
}

function renderDetailsPanel() {
  const result = getCurrentImage();
  const verdictText = item.reason ? `${result.verdict}: ${item.reason}` : result.verdict;
  const fileText = result.page ? `${result.image}, page ${result.page}` : result.image;
  const panel = createElement(
    "div",
    {},
    createElement("h2", {}, getClassTitle(item.class)),
    createElement("p", { className: result.verdict }, verdictText),
    createTable(item.class ? buildScoreRows(result) : []),
    createTable(buildMetadataRows(result)),
    createMutedText("p", fileText),
  );
  if (item.history.length > 0) {
    panel.append(createElement("h2", {}, "Decisions"), ...item.history.toReversed().map(createHistoryEntry));
  }
  getElement("facts").replaceChildren(panel);
}

function buildScoreRows({ probabilities, label, score }) {
  const rankedClasses = Object.entries(probabilities ?? {}).sort((a, b) => b[1] - a[1]);
  const topClasses = rankedClasses.slice(0, MAX_LISTED_PROBABILITIES);
  if (topClasses.length > 0) return topClasses.map(([name, probability]) => [name, probability.toFixed(2)]);
  return score === null ? [] : [[label ?? "Score", score.toFixed(2)]];
}

function buildMetadataRows({ site, width, height, pixel_size_nm: pixelSizeNm }) {
  const rows = [];
  if (site) {
    rows.push(["Lot", site.lot], ["Wafer", site.wafer], ["Defect", String(site.defect_id)]);
    if (site.die_x !== null) rows.push(["Die", `${site.die_x}, ${site.die_y}`]);
  }
  if (width) {
    const pixelSizeText = pixelSizeNm ? `, ${pixelSizeNm} nm per pixel` : "";
    rows.push(["Size", `${width} × ${height}${pixelSizeText}`]);
  }
  return rows;
}

function createHistoryEntry(decision) {
  const label = createElement(decision.undone ? "s" : "b", {}, decision.label);
  return createElement(
    "p",
    {},
    label,
    createMutedText("span", ` ${decision.author}, ${formatTimestamp(decision.time)}`),
  );
}

// Zooms about the pointer.
function handleWheel(event) {
  event.preventDefault();
  const image = getCurrentImage();
  const [viewX, viewY, viewWidth, viewHeight] = viewBox;
  const newWidth = clampValue(viewWidth * Math.exp(event.deltaY / 400), MIN_VIEW_WIDTH, image.width);
  if (newWidth === image.width) {
    setViewBox([0, 0, image.width, image.height]);
    return;
  }
  const scale = newWidth / viewWidth;
  const { x, y } = toImagePoint(event.clientX, event.clientY);
  setViewBox([x - (x - viewX) * scale, y - (y - viewY) * scale, newWidth, viewHeight * scale]);
}

function getDragMode(event) {
  if (event.shiftKey || event.button !== 0 || !canEditBoxes()) return "pan";
  if (event.target.dataset.corner) return "resize";
  return event.target.dataset.box ? "move" : "draw";
}

function handlePointerDown(event) {
  const mode = getDragMode(event);
  const { box: boxIndexText, corner } = event.target.dataset;
  if (mode !== "pan") selectedBoxIndex = boxIndexText ? Number(boxIndexText) : null;
  const startPoint = toImagePoint(event.clientX, event.clientY);
  const startBox = item.boxes[selectedBoxIndex]?.box;
  let fixedCorner = startPoint;
  if (mode === "resize") {
    const [x1, y1, x2, y2] = startBox;
    fixedCorner = corner === "top-left" ? { x: x2, y: y2 } : { x: x1, y: y1 };
  }
  drag = { mode, startEvent: event, startPoint, startBox, fixedCorner, hasChangedBox: false };
  canvas.setPointerCapture(event.pointerId);
  renderBoxes();
}

function handlePointerMove(event) {
  if (!drag) return;
  const distance = Math.hypot(event.clientX - drag.startEvent.clientX, event.clientY - drag.startEvent.clientY);
  if (!drag.hasChangedBox && distance < MIN_DRAG_DISTANCE) return;
  const point = toImagePoint(event.clientX, event.clientY);
  const deltaX = point.x - drag.startPoint.x;
  const deltaY = point.y - drag.startPoint.y;
  if (drag.mode === "pan") {
    const [viewX, viewY, viewWidth, viewHeight] = viewBox;
    setViewBox([viewX - deltaX, viewY - deltaY, viewWidth, viewHeight]);
    return;
  }

  if (drag.mode === "draw" && !drag.hasChangedBox) {
    item.boxes.push({ label: getNewBoxLabel() });
    selectedBoxIndex = item.boxes.length - 1;
  }
  drag.hasChangedBox = true;
  const selectedBox = item.boxes[selectedBoxIndex];
  if (drag.mode === "move") {
    const [x1, y1, x2, y2] = drag.startBox;
    selectedBox.box = [x1 + deltaX, y1 + deltaY, x2 + deltaX, y2 + deltaY];
  } else {
    const { x, y } = drag.fixedCorner;
    selectedBox.box = [Math.min(x, point.x), Math.min(y, point.y), Math.max(x, point.x), Math.max(y, point.y)];
  }
  renderBoxes();
}

function handlePointerUp() {
  if (drag?.hasChangedBox) enqueueAction(() => saveBoxes(item.boxes));
  drag = null;
}

function getNewBoxLabel() {
  const classNames = listDefectClasses().map((classInfo) => classInfo.name);
  if (classNames.includes(item.class)) return item.class;
  return classNames[0] ?? "defect";
}

canvas.addEventListener("wheel", handleWheel, { passive: false });
canvas.addEventListener("pointerdown", handlePointerDown);
canvas.addEventListener("pointermove", handlePointerMove);
canvas.addEventListener("pointerup", handlePointerUp);
