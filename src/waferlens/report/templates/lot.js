// The wafer maps, filters and defect details of lot.html. This script is appended to wafer_map.js.

const ARRAY_TYPES = {
  ids: Float64Array,
  positions: Float32Array,
  sizes: Float32Array,
  classIndices: Uint32Array,
  flags: Uint8Array,
};
const FLAG_NAMES = ["in a cluster", "repeater", "adder"]; // in the bit order of `WaferSummary.defect_flags`

const getElement = (id) => document.getElementById(id);
const { classes, wafers } = JSON.parse(getElement("lot-data").textContent);
const largestWafer = wafers.reduce((largest, wafer) => (wafer.radius > largest.radius ? wafer : largest));
const hiddenClassIndices = new Set();
let selectedWafer = null; // null stacks all wafers
let requiredFlag = 0; // 0 shows all defects

for (const wafer of wafers) {
  for (const [name, ArrayType] of Object.entries(ARRAY_TYPES)) wafer[name] = unpack(wafer[name], ArrayType);
  wafer.colourOf = (index) => getDefectColor(wafer, index);
}

const mainMap = new WaferMap(getElement("map"), (selection) => {
  mainMap.selection = selection;
  showDefectDetails(selection);
  mainMap.draw();
});
const tiles = [...document.querySelectorAll(".tiles button")].map(createTile);

function createTile(button) {
  const wafer = wafers[button.dataset.wafer] ?? null;
  const map = new WaferMap(button.querySelector("canvas"));
  map.showsHeatMap = !wafer;
  button.addEventListener("click", () => {
    selectedWafer = wafer;
    drawMainMap();
  });
  return { button, wafer, map };
}

// Returns null for a defect that the filters hide.
function getDefectColor(wafer, index) {
  const classIndex = wafer.classIndices[index];
  if (hiddenClassIndices.has(classIndex)) return null;
  if (requiredFlag && !(wafer.flags[index] & requiredFlag)) return null;
  return classes[classIndex].color;
}

function formatDefectGeometry(wafer, index) {
  const [x, y] = wafer.positions.slice(2 * index, 2 * index + 2);
  const parts = [`${(x / 1000).toFixed(3)}, ${(y / 1000).toFixed(3)} mm`];
  if (wafer.pitch) {
    const die = [x, y].map((value, axis) => Math.floor((value - wafer.corner[axis]) / wafer.pitch[axis]));
    parts.push(`die ${die.join(", ")}`);
  }
  const size = wafer.sizes[index];
  if (size > 0) parts.push(`${Number(size.toPrecision(3))} µm`);
  return parts.join(" · ");
}

function showDefectDetails(selection) {
  getElement("defect").hidden = !selection;
  getElement("hint").hidden = Boolean(selection);
  if (!selection) return;
  const { layer: wafer, index } = selection;
  const [fileName, caption, thumbnailUrl] = wafer.images[index] ?? [];
  let imageText = fileName || "No image";
  if (fileName && !thumbnailUrl) imageText += " (no thumbnail in this report)";
  getElement("defect-class").textContent = classes[wafer.classIndices[index]].name;
  getElement("defect-facts").textContent = [
    `Wafer ${wafer.title}, defect ${wafer.ids[index]}`,
    formatDefectGeometry(wafer, index),
    FLAG_NAMES.filter((_, bit) => wafer.flags[index] & (1 << bit)).join(" · "),
    caption,
    imageText,
  ].filter(Boolean).join("\n");
  getElement("defect-picture").hidden = !thumbnailUrl;
  if (thumbnailUrl) getElement("defect-picture").src = thumbnailUrl;
}

// If `wafer` is null, shows all wafers stacked on the layout of the largest.
function showWafer(map, wafer) {
  if (wafer) map.show(wafer, [wafer]);
  else map.show(largestWafer, wafers);
}

function drawMainMap() {
  mainMap.showsHeatMap = getElement("heat-map").checked;
  showWafer(mainMap, selectedWafer);
  const singleWafer = wafers.length === 1 ? wafers[0] : selectedWafer;
  let title = singleWafer ? `Wafer ${singleWafer.title}` : `All ${wafers.length} wafers, stacked`;
  if (mainMap.showsHeatMap) title += `; highest defect count per die: ${mainMap.maxCellCount.toLocaleString("en")}`;
  getElement("map-title").textContent = title;
  for (const { button, wafer } of tiles) button.setAttribute("aria-pressed", wafer === selectedWafer);
}

function drawAllMaps() {
  drawMainMap();
  for (const { map, wafer } of tiles) showWafer(map, wafer);
}

for (const checkbox of document.querySelectorAll("[data-class]")) {
  checkbox.addEventListener("change", () => {
    const classIndex = Number(checkbox.dataset.class);
    if (checkbox.checked) hiddenClassIndices.delete(classIndex);
    else hiddenClassIndices.add(classIndex);
    drawAllMaps();
  });
}
getElement("flag-filter").addEventListener("change", (event) => {
  requiredFlag = Number(event.target.value);
  drawAllMaps();
});
getElement("heat-map").addEventListener("change", drawMainMap);
addEventListener("resize", () => mainMap.scheduleDraw());
drawAllMaps();
