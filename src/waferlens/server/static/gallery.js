// The gallery: filters, paging, the card selection and the wafer map.
// `WaferMap` and `unpack` are globals of wafer_map.js.
import {
  clampValue,
  createClassSwatch,
  createElement,
  createMutedText,
  enqueueAction,
  formatCount,
  getClassColor,
  getClassTitle,
  getElement,
  getJson,
  isPressed,
  serverState,
} from "./page.js";

const PAGE_SIZE = 60;
const FILTER_IDS = ["status", "verdict", "lot", "wafer", "label"];
// With more items, one decision does not visibly change the wafer map, so the map is not reloaded.
const MAX_ITEMS_FOR_MAP_RELOAD = 5000;

const selectedIds = new Set();
let cards = [];
let cursorIndex = 0;
let anchorIndex = 0; // the fixed end of a range selection
let pageOffset = 0;
let totalCount = 0;
let openItem;
let waferMap;
let renderedMapFilterJson = "";

export function initializeGallery(onOpenItem) {
  openItem = onOpenItem;
  waferMap = new WaferMap(getElement("map"), (defect) => {
    if (defect) enqueueAction(() => openItem(defect.layer.ids[defect.index]));
  });
  for (const id of FILTER_IDS) {
    getElement(id).addEventListener("change", (event) => {
      event.target.blur();
      enqueueAction(loadFirstPage);
    });
  }
  getElement("earlier").onclick = () => enqueueAction(() => changePage(-1));
  getElement("later").onclick = () => enqueueAction(() => changePage(1));
}

export function getSelectedIds() {
  return [...selectedIds];
}

export function getCursorItemId() {
  return cards[cursorIndex]?.id;
}

export function isEmpty() {
  return cards.length === 0;
}

export function loadFirstPage() {
  pageOffset = 0;
  cursorIndex = 0;
  return loadPage();
}

// If `focusIds` is not empty, the cursor moves to the first card that has one of these ids.
export async function loadPage(focusIds = []) {
  const page = isPressed("grouped")
    ? await getJson("groups", getFilter())
    : await getJson("items", { ...getFilter(), offset: pageOffset, limit: PAGE_SIZE });
  cards = page.items;
  totalCount = page.total;
  if (isEmpty() && pageOffset > 0) {
    pageOffset = Math.max(0, pageOffset - PAGE_SIZE);
    return loadPage(focusIds);
  }
  renderCards();
  setCursor(focusIds.length > 0 ? cards.findIndex((card) => focusIds.includes(card.id)) : cursorIndex);
  renderWaferMap().catch(() => {});
}

export async function updateAfterDecision(itemIds) {
  const hidesReviewedItems = getFilter().status === "open";
  const isDecided = (card) => itemIds.includes(card.id);
  const remainingCards = cards.filter((card) => !isDecided(card));
  const decidedCount = cards.length - remainingCards.length;
  if (decidedCount > 0 && hidesReviewedItems) {
    cursorIndex = cards.findIndex(isDecided);
  } else if (decidedCount > 0) {
    cursorIndex = Math.min(cards.findLastIndex(isDecided) + 1, cards.length - 1);
  }
  // A reload would cluster the items again, so groups are kept until all of their cards have been reviewed.
  const keepsGroups = hidesReviewedItems && isPressed("grouped") && remainingCards.length > 0;
  if (!keepsGroups) return loadPage();
  cards = remainingCards;
  totalCount -= decidedCount;
  renderCards();
  setCursor(cursorIndex);
}

export function moveCursor(columnStep, rowStep, extendSelection) {
  const index = rowStep !== 0 && !isEmpty() ? findCardInAdjacentRow(rowStep) : cursorIndex + columnStep;
  setCursor(index, extendSelection);
}

export function selectAllCards() {
  selectCards(cards);
}

function getFilter() {
  const entries = FILTER_IDS.map((id) => [id, getElement(id).value]);
  return Object.fromEntries(entries.filter(([, value]) => value));
}

function changePage(pageStep) {
  pageOffset += pageStep * PAGE_SIZE;
  cursorIndex = 0;
  return loadPage();
}

// Returns the index of the nearest card above (rowStep -1) or below (1) the cursor, or `cursorIndex` if there is none.
function findCardInAdjacentRow(rowStep) {
  const cursorRect = cards[cursorIndex].element.getBoundingClientRect();
  let nearestIndex = cursorIndex;
  let minDistance = Infinity;
  for (const [index, card] of cards.entries()) {
    const rect = card.element.getBoundingClientRect();
    const verticalDistance = (rect.top - cursorRect.top) * rowStep;
    const distance = 100 * verticalDistance + Math.abs(rect.left - cursorRect.left); // the row outweighs the column
    if (verticalDistance > 1 && distance < minDistance) {
      nearestIndex = index;
      minDistance = distance;
    }
  }
  return nearestIndex;
}

function setCursor(index, extendSelection = false) {
  cursorIndex = clampValue(index, 0, cards.length - 1);
  if (!extendSelection) anchorIndex = cursorIndex;
  const firstIndex = Math.min(anchorIndex, cursorIndex);
  const lastIndex = Math.max(anchorIndex, cursorIndex);
  selectCards(cards.slice(firstIndex, lastIndex + 1));
  cards[cursorIndex]?.element.scrollIntoView({ block: "nearest" });
}

function selectCards(cardsToSelect) {
  selectedIds.clear();
  for (const card of cardsToSelect) selectedIds.add(card.id);
  renderSelection();
}

function toggleCardSelection(card, index) {
  if (selectedIds.has(card.id)) {
    selectedIds.delete(card.id);
  } else {
    selectedIds.add(card.id);
  }
  cursorIndex = index;
  anchorIndex = index;
  renderSelection();
}

function renderSelection() {
  for (const card of cards) card.element.setAttribute("aria-selected", selectedIds.has(card.id));
  const isGrouped = isPressed("grouped");
  const start = isGrouped ? 0 : pageOffset;
  const end = start + cards.length;
  const selectionText = selectedIds.size > 1 ? `${selectedIds.size} selected · ` : "";
  const rangeText = `${formatCount(start + 1)} to ${formatCount(end)} of ${formatCount(totalCount)}`;
  getElement("count").textContent = isEmpty() ? "" : selectionText + rangeText;
  getElement("earlier").disabled = start === 0;
  getElement("later").disabled = isGrouped || end >= totalCount;
}

function renderCards() {
  const elements = [];
  for (const [index, card] of cards.entries()) {
    const startsGroup = card.group !== undefined && card.group !== cards[index - 1]?.group;
    if (startsGroup) elements.push(createGroupHeader(card.group, index));
    card.element = createCardElement(card, index);
    elements.push(card.element);
  }
  if (isEmpty()) {
    const message = "No items to show. Change the filters, or add a run to the workspace.";
    elements.push(createElement("p", { className: "full-row empty muted" }, message));
  }
  getElement("gallery").replaceChildren(...elements);
}

function createGroupHeader(groupIndex, firstCardIndex) {
  const groupCards = cards.filter((card) => card.group === groupIndex);
  function selectGroup() {
    setCursor(firstCardIndex);
    selectCards(groupCards);
  }
  const button = createElement("button", {}, `Select these ${groupCards.length}`);
  button.onclick = () => enqueueAction(selectGroup);
  return createElement("div", { className: "full-row" }, button);
}

function createCardElement(card, index) {
  const thumbnail = createElement("img", {
    src: `/api/items/${card.id}/thumbnail?version=${serverState.start}-${card.reviewed}`,
    alt: "No image",
    loading: "lazy",
    draggable: false,
  });
  const className = createElement("b", { className: "name" }, getClassTitle(card.class));
  const classRow = createElement("div", {}, createClassSwatch(card.class), className);
  if (!card.reviewed && card.score !== null) classRow.append(createMutedText("span", card.score.toFixed(2)));
  const itemName = createElement("span", { className: "name muted" }, card.name);
  const status = createElement("span", { className: card.reviewed ? "reviewed" : card.verdict }, getStatusText(card));
  const statusRow = createElement("div", {}, itemName, status);

  const title = [card.name, card.reason].filter(Boolean).join("\n");
  const element = createElement("div", { className: "card", role: "option", title }, thumbnail, classRow, statusRow);
  element.dataset.id = card.id;
  element.onclick = (event) => {
    if (event.ctrlKey || event.metaKey) {
      toggleCardSelection(card, index);
    } else {
      setCursor(index, event.shiftKey);
    }
  };
  element.ondblclick = () => enqueueAction(() => openItem(card.id));
  return element;
}

function getStatusText(card) {
  if (card.reviewed) return "✓ reviewed";
  return ["unsure", "unknown"].includes(card.reason) ? card.reason : card.verdict;
}

async function renderWaferMap() {
  const filter = { ...getFilter(), status: "all" };
  const filterJson = JSON.stringify(filter);
  if (filterJson === renderedMapFilterJson && totalCount > MAX_ITEMS_FOR_MAP_RELOAD) return;
  const wafer = await getJson("map", filter);
  renderedMapFilterJson = filterJson;
  getElement("map").hidden = !wafer;
  if (!wafer) return;
  const classIndices = unpack(wafer.kinds, Uint32Array);
  const classColors = wafer.classes.map(getClassColor);
  const layer = {
    ids: unpack(wafer.ids, Float64Array),
    positions: unpack(wafer.positions, Float32Array),
    colourOf: (index) => classColors[classIndices[index]],
  };
  waferMap.show(wafer, [layer]);
}
