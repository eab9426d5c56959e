// Shared state, DOM construction, API requests and the action queue.
// Text from files and users is only ever inserted as text nodes, never parsed as HTML.

const DEFAULT_CLASS_COLOR = "#8a97a5";
const TOAST_DURATION_MS = 2500;
const ERROR_TOAST_DURATION_MS = 10000;

// The latest response of GET /api/state.
export const serverState = { classes: [], lots: [] };

let toastTimer;
let actionQueue = Promise.resolve();

export function getClassTitle(name) {
  // The class "pass" means that no defect was predicted, even if the image's verdict is not "pass".
  if (name === "pass") return "No defect";
  return name || "Not judged";
}

export function findClass(name) {
  return serverState.classes.find((classInfo) => classInfo.name === name);
}

export function getClassColor(name) {
  return findClass(name)?.colour ?? DEFAULT_CLASS_COLOR;
}

export function listDefectClasses() {
  return serverState.classes.filter((classInfo) => !classInfo.clean);
}

export function formatCount(count) {
  return count.toLocaleString("en");
}

export function formatTimestamp(timestamp) {
  return new Date(timestamp).toLocaleString();
}

export function clampValue(value, min, max) {
  return Math.max(min, Math.min(value, max));
}

export function getElement(id) {
  return document.getElementById(id);
}

export function isPressed(buttonId) {
  return getElement(buttonId).getAttribute("aria-pressed") === "true";
}

export function setPressed(buttonId, pressed) {
  getElement(buttonId).setAttribute("aria-pressed", pressed);
}

export function togglePressed(buttonId) {
  setPressed(buttonId, !isPressed(buttonId));
}

// Falsy children other than 0 are skipped.
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child || child === 0));
  return element;
}

export function createMutedText(tag, text) {
  return createElement(tag, { className: "muted" }, text);
}

export function createClassSwatch(name) {
  const swatch = createElement("i", { className: "swatch" });
  swatch.style.background = getClassColor(name);
  return swatch;
}

// The first value of each row is its header.
export function createTable(rows) {
  const table = createElement("table");
  for (const [header, ...values] of rows) {
    const cells = values.map((value) => createElement("td", {}, value));
    table.append(createElement("tr", {}, createElement("th", {}, header), ...cells));
  }
  return table;
}

export function showToast(text, isError = false) {
  const toast = getElement("toast");
  toast.textContent = text;
  toast.className = isError ? "failed" : "";
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => toast.replaceChildren(), isError ? ERROR_TOAST_DURATION_MS : TOAST_DURATION_MS);
}

export function getJson(path, query = {}) {
  return fetchJson(`${path}?${new URLSearchParams(query)}`);
}

export function postJson(path, body = {}) {
  const author = getElement("author").value.trim() || serverState.user;
  return fetchJson(path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ author, ...body }),
  });
}

// Actions run sequentially, so that a key pressed during a request acts on the state that the request produces.
export function enqueueAction(action) {
  actionQueue = actionQueue.then(action).catch((error) => showToast(error.message, true));
}

async function fetchJson(path, options) {
  let response;
  try {
    response = await fetch(`/api/${path}`, options);
  } catch {
    throw new Error("The server is not responding; nothing was saved.");
  }
  const body = await response.json().catch(() => ({ detail: response.statusText }));
  if (!response.ok) throw new Error(body.detail);
  return body;
}
