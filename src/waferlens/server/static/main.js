// The entry point: the header and sidebar, decisions, keyboard shortcuts and polling.
import * as gallery from "./gallery.js";
import { refreshModels } from "./models.js";
import {
  createClassSwatch,
  createElement,
  createMutedText,
  enqueueAction,
  findClass,
  formatCount,
  getElement,
  getJson,
  listDefectClasses,
  postJson,
  serverState,
  setPressed,
  showToast,
  togglePressed,
} from "./page.js";
import * as viewer from "./viewer.js";

const POLL_INTERVAL_MS = 2000;
const TAB_IDS = ["review", "models"];
const DRIFT_SIGNAL_TITLES = { score: "Mean score", review_share: "Review share" };
const CLASS_KEYS = [..."123456789"];
const NO_KEY_SYMBOL = "·";
const KEYS_ALLOWED_WITH_MODIFIER = ["z", "a"];

// By the lowercase value of `event.key`.
const COMMON_SHORTCUTS = {
  c: confirmItems,
  z: undoDecision,
  0: () => submitDecision(serverState.no_defect),
  arrowleft: (event) => navigateItems(-1, 0, event),
  arrowright: (event) => navigateItems(1, 0, event),
  arrowup: (event) => navigateItems(0, -1, event),
  arrowdown: (event) => navigateItems(0, 1, event),
  ...Object.fromEntries(CLASS_KEYS.map((key, index) => [key, () => submitDefectClass(index)])),
};
const GALLERY_SHORTCUTS = {
  a: gallery.selectAllCards,
  g: toggleGrouping,
  enter: openCursorItem,
};
const VIEWER_SHORTCUTS = {
  escape: returnToGallery,
  o: () => viewer.toggleLayer("overlay"),
  h: () => viewer.toggleLayer("heat"),
  r: () => viewer.toggleLayer("reference"),
  i: viewer.showNextImage,
  delete: viewer.deleteSelectedBox,
  backspace: viewer.deleteSelectedBox,
};
// By element id.
const BUTTON_ACTIONS = {
  confirm: confirmItems,
  "viewer-confirm": confirmItems,
  undo: undoDecision,
  all: gallery.selectAllCards,
  grouped: toggleGrouping,
  close: returnToGallery,
  overlay: () => viewer.toggleLayer("overlay"),
  heat: () => viewer.toggleLayer("heat"),
  reference: () => viewer.toggleLayer("reference"),
  "other-image": viewer.showNextImage,
};

let renderedStateJson = "";

async function refreshState() {
  const state = await getJson("state");
  const stateJson = JSON.stringify(state);
  if (stateJson === renderedStateJson) return;
  renderedStateJson = stateJson;
  // The server has restarted, possibly with another workspace, so the loaded item ids may be invalid.
  if (serverState.start && serverState.start !== state.start) location.reload();
  Object.assign(serverState, state);
  renderHeader();
  renderDriftStatus();
  renderFilterOptions();
  renderClassButtons();
}

function renderHeader() {
  const { counts, problems, waiting_files: pendingFileCount } = serverState;
  getElement("workspace").textContent = serverState.workspace;
  getElement("author").placeholder = serverState.user;
  const progressParts = [
    `${formatCount(counts.waiting)} need review`,
    `${formatCount(counts.reviewed)} of ${formatCount(counts.items)} reviewed`,
  ];
  if (pendingFileCount) progressParts.push(`${formatCount(pendingFileCount)} files pending`);
  getElement("progress").textContent = progressParts.join(" · ");
  getElement("problems").hidden = problems.length === 0;
  getElement("problems").textContent = problems.join("\n");
}

function renderDriftStatus() {
  const { drifting: isDrifting, signals } = serverState.drift;
  const lines = [];
  for (const [name, { value, low, high }] of Object.entries(signals)) {
    lines.push(`${DRIFT_SIGNAL_TITLES[name]} ${value.toFixed(2)}, expected ${low.toFixed(2)} to ${high.toFixed(2)}`);
  }
  const chip = getElement("drift");
  chip.hidden = lines.length === 0;
  chip.className = isDrifting ? "chip alarm" : "chip";
  chip.textContent = isDrifting ? "Drift" : "No drift";
  chip.title = lines.join("\n");
}

function renderFilterOptions() {
  const selectedLot = getElement("lot").value;
  const matchingLots = serverState.lots.filter((lot) => !selectedLot || lot.name === selectedLot);
  const lotNames = serverState.lots.map((lot) => lot.name);
  const waferNames = [...new Set(matchingLots.flatMap((lot) => lot.wafers))].sort();
  const classNames = serverState.classes.map((classInfo) => classInfo.name);
  setSelectOptions("lot", lotNames);
  setSelectOptions("wafer", waferNames);
  setSelectOptions("label", classNames);
}

function setSelectOptions(selectId, names) {
  const select = getElement(selectId);
  const oldValues = [...select.options].map((option) => option.value);
  const newValues = ["", ...names.filter(Boolean)];
  if (JSON.stringify(oldValues) === JSON.stringify(newValues)) return;
  const options = newValues.map((value) => new Option(value || "Any", value, false, value === select.value));
  select.replaceChildren(...options);
}

function renderClassButtons() {
  const buttons = listDefectClasses().map((classInfo, index) =>
    createClassButton(classInfo, CLASS_KEYS[index] ?? NO_KEY_SYMBOL, classInfo.name),
  );
  for (const classInfo of serverState.classes) {
    if (classInfo.clean && classInfo.name !== serverState.no_defect && classInfo.name !== "pass") {
      buttons.push(createClassButton(classInfo, NO_KEY_SYMBOL, classInfo.name));
    }
  }
  buttons.push(createClassButton(findClass(serverState.no_defect), "0", "No defect"));
  getElement("classes").replaceChildren(...buttons);
}

function createClassButton(classInfo, key, title) {
  return createElement(
    "button",
    { onclick: () => enqueueAction(() => submitDecision(classInfo.name)) },
    createElement("kbd", {}, key),
    createClassSwatch(classInfo.name),
    createElement("span", { className: "name" }, title),
    createMutedText("span", formatCount(classInfo.count)),
  );
}

// Applies to the selected box, the open item or the selected cards. Without `label`, the current label is confirmed.
async function submitDecision(label) {
  const wasViewerOpen = viewer.isOpen();
  const itemIds = wasViewerOpen ? [viewer.getOpenItemId()] : gallery.getSelectedIds();
  if (itemIds.length === 0) return;
  if (label && viewer.hasSelectedBox() && label !== serverState.no_defect) {
    await viewer.relabelSelectedBox(label);
    return refreshState();
  }

  const { decided: decisionCount } = await postJson("decisions", { items: itemIds, label });
  if (decisionCount === 0) {
    showToast("This image was not judged, so there is nothing to confirm. Choose a class.");
  } else if (label) {
    showToast(`${formatCount(decisionCount)} labelled ${label}`);
  } else {
    showToast(`${formatCount(decisionCount)} confirmed`);
  }
  if (label && !findClass(label)) await refreshState(); // the cards need the color of the new class
  await gallery.updateAfterDecision(itemIds);
  if (wasViewerOpen && gallery.isEmpty()) {
    viewer.closeItem();
  } else if (wasViewerOpen) {
    await openCursorItem();
  }
  refreshState().catch(() => {});
}

function confirmItems() {
  return submitDecision();
}

async function submitDefectClass(classIndex) {
  const classInfo = listDefectClasses()[classIndex];
  if (classInfo) await submitDecision(classInfo.name);
}

async function undoDecision() {
  const { items: itemIds } = await postJson("undo");
  showToast(itemIds.length > 0 ? `Undone for ${formatCount(itemIds.length)}` : "You have no decisions to undo.");
  await refreshState();
  await gallery.loadPage(itemIds);
  if (viewer.isOpen() && itemIds.length > 0) await viewer.openItem(itemIds[0]);
}

async function openCursorItem() {
  if (!gallery.isEmpty()) await viewer.openItem(gallery.getCursorItemId());
}

async function returnToGallery() {
  const itemId = viewer.getOpenItemId();
  viewer.closeItem();
  if (viewer.hasSavedEdits()) await Promise.all([gallery.updateAfterDecision([itemId]), refreshState()]);
}

async function navigateItems(columnStep, rowStep, event) {
  if (viewer.isOpen()) {
    // The viewer has no grid, so every arrow key moves to the previous or next item.
    gallery.moveCursor(columnStep + rowStep, 0, event.shiftKey);
    await openCursorItem();
  } else {
    gallery.moveCursor(columnStep, rowStep, event.shiftKey);
  }
}

function toggleGrouping() {
  togglePressed("grouped");
  return gallery.loadFirstPage();
}

function showTab(activeTabId) {
  for (const tabId of TAB_IDS) {
    getElement(tabId).hidden = tabId !== activeTabId;
    setPressed(`tab-${tabId}`, tabId === activeTabId);
  }
  enqueueAction(activeTabId === "models" ? refreshModels : refreshState);
}

function handleKeyDown(event) {
  const key = event.key.toLowerCase();
  if (event.target.matches("input, select")) {
    if (key === "escape") event.target.blur();
    return;
  }
  if (getElement("review").hidden) return;
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (hasModifier && !KEYS_ALLOWED_WITH_MODIFIER.includes(key)) return;
  if (key === "enter" && event.target.matches("button")) return;
  if (key === "n") {
    event.preventDefault();
    getElement("new-name").focus();
    return;
  }
  if (!(key in COMMON_SHORTCUTS || key in GALLERY_SHORTCUTS || key in VIEWER_SHORTCUTS)) return;
  event.preventDefault();
  // Key auto-repeat must not label items that the reviewer has not seen.
  if (event.repeat && !key.startsWith("arrow")) return;
  enqueueAction(() => runShortcut(key, event));
}

// The shortcut is looked up when it runs, because an earlier action in the queue may open or close the viewer.
function runShortcut(key, event) {
  const paneShortcuts = viewer.isOpen() ? VIEWER_SHORTCUTS : GALLERY_SHORTCUTS;
  const action = paneShortcuts[key] ?? COMMON_SHORTCUTS[key];
  return action?.(event);
}

// A button that kept the focus after a mouse click would capture the Enter key.
function blurClickedButton(event) {
  const isMouseClick = event.detail > 0;
  if (isMouseClick) event.target.closest("button")?.blur();
}

function submitNewClass(event) {
  event.preventDefault();
  const input = getElement("new-name");
  const name = input.value.trim();
  input.value = "";
  input.blur();
  if (name) enqueueAction(() => submitDecision(name));
}

async function pollServer() {
  if (document.hidden) return;
  const previousItemCount = serverState.counts?.items;
  const refreshActiveTab = getElement("models").hidden ? refreshState : refreshModels;
  await refreshActiveTab().catch(() => {});
  if (serverState.counts?.items !== previousItemCount && gallery.isEmpty()) enqueueAction(() => gallery.loadPage());
}

addEventListener("keydown", handleKeyDown);
addEventListener("click", blurClickedButton);
for (const [buttonId, action] of Object.entries(BUTTON_ACTIONS)) {
  getElement(buttonId).onclick = () => enqueueAction(action);
}
for (const tabId of TAB_IDS) {
  getElement(`tab-${tabId}`).onclick = () => showTab(tabId);
}
getElement("new-class").onsubmit = submitNewClass;
getElement("lot").addEventListener("change", renderFilterOptions);

const authorInput = getElement("author");
authorInput.value = localStorage.getItem("author") ?? "";
authorInput.onchange = () => localStorage.setItem("author", authorInput.value);

gallery.initializeGallery(viewer.openItem);
enqueueAction(async () => {
  await refreshState();
  await gallery.loadPage();
});
setInterval(pollServer, POLL_INTERVAL_MS);
