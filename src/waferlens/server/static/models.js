// The "Models and export" tab: the current model, retrainings, promotion, rollback and exports.
import {
  createElement,
  createMutedText,
  createTable,
  enqueueAction,
  formatTimestamp,
  getElement,
  getJson,
  postJson,
  showToast,
} from "./page.js";

const RATE_TITLES = {
  escapes: "Defects that pass",
  wrong_class: "Automated calls in the wrong class",
  overkill: "Clean images flagged",
  to_review: "Sent to review",
};
const RETRAINING_OVERHEAD_SECONDS = 20; // the estimated duration beyond the training time
const MAX_DISPLAYED_PROGRESS = 0.95;

let renderedOverviewJson = "";

export async function refreshModels() {
  const overview = await getJson("models");
  const overviewJson = JSON.stringify(overview);
  if (overviewJson === renderedOverviewJson) return;
  renderedOverviewJson = overviewJson;

  const { current: currentModel, promotions, trainings } = overview;
  const activePromotions = promotions.filter((promotion) => !promotion.rolled_back);
  getElement("current").replaceChildren(createModelSummary(currentModel, activePromotions.at(-1)));
  getElement("rollback").disabled = activePromotions.length < 2;
  getElement("retrain").disabled = trainings.some((training) => training.state === "running");
  const panels = trainings.toReversed().map((training) => createTrainingPanel(training, currentModel));
  getElement("trainings").replaceChildren(...panels);
}

function formatAttribution({ time, author }) {
  return `${formatTimestamp(time)}, by ${author}`;
}

function createModelSummary(model, promotion) {
  if (!model) return createMutedText("p", "None yet. Retraining creates a classifier from the reviewed images.");
  return createTable([["Name", model.name], ["Since", formatAttribution(promotion)], ...Object.entries(model.facts)]);
}

function createTrainingPanel(training, currentModel) {
  const panel = createElement(
    "section",
    { className: "panel training" },
    createElement("h2", {}, `Retraining ${training.id}`),
    createMutedText("p", formatAttribution(training)),
  );
  if (training.state === "failed") {
    panel.append(createElement("p", { className: "notice" }, training.problem));
  } else if (training.state === "running") {
    panel.append(createProgressBar(training));
  } else {
    panel.append(...createOutcomeElements(training, currentModel));
  }
  return panel;
}

// The bar is indeterminate for a training that is limited by epochs instead of minutes.
function createProgressBar(training) {
  const progressBar = createElement("progress");
  if (training.minutes) {
    const expectedSeconds = 60 * training.minutes + RETRAINING_OVERHEAD_SECONDS;
    progressBar.value = Math.min(MAX_DISPLAYED_PROGRESS, training.seconds / expectedSeconds);
  }
  return progressBar;
}

function createOutcomeElements(training, currentModel) {
  const isInUse = currentModel?.identity === training.identity;
  const elements = [createComparisonTable(training.old, training.new)];
  if (training.new_classes.length > 0) {
    elements.push(createElement("p", {}, `New classes: ${training.new_classes.join(", ")}`));
  }
  if (!isInUse && currentModel && currentModel.identity !== training.compared_with) {
    const message = "The old model of this comparison is not the model in use.";
    elements.push(createElement("p", { className: "notice" }, message));
  }
  if (training.notes.length > 0) {
    const notes = training.notes.map((note) => createMutedText("p", note));
    elements.push(createElement("details", {}, createMutedText("summary", "Notes"), ...notes));
  }
  const button = createElement("button", { className: "primary", disabled: isInUse }, isInUse ? "In use" : "Promote");
  button.onclick = () => enqueueAction(() => promoteModel(training.id));
  elements.push(createElement("p", {}, button));
  return elements;
}

// `oldMetrics` is null if there was no model before the retraining.
function createComparisonTable(oldMetrics, newMetrics) {
  const rows = [[`${newMetrics.images} held-out images`, createElement("b", {}, "Old"), createElement("b", {}, "New")]];
  if (newMetrics.headline) {
    const oldValue = oldMetrics?.headline?.value;
    const newValue = newMetrics.headline.value;
    const newCell = createComparisonCell(formatMetric(newValue), newValue - oldValue);
    rows.push([newMetrics.headline.name, formatMetric(oldValue), newCell]);
  }
  for (const [name, title] of Object.entries(RATE_TITLES)) {
    const oldRate = oldMetrics?.[name];
    const newRate = newMetrics[name];
    const improvement = oldRate?.of && newRate.of ? oldRate.rate - newRate.rate : 0; // lower rates are better
    rows.push([title, formatRate(oldRate), createComparisonCell(formatRate(newRate), improvement)]);
  }
  return createTable(rows);
}

function createComparisonCell(text, improvement) {
  const cell = createElement("span", {}, text);
  if (improvement > 0) cell.className = "better";
  if (improvement < 0) cell.className = "worse";
  return cell;
}

function formatMetric(value) {
  return value?.toFixed(3) ?? "-";
}

function formatRate(rate) {
  return rate?.of ? `${rate.count} of ${rate.of}, ${(100 * rate.rate).toFixed(0)}%` : "-";
}

async function startRetraining() {
  await postJson("trainings", { minutes: Number(getElement("minutes").value) });
  await refreshModels();
}

async function promoteModel(trainingId) {
  await postJson(`trainings/${trainingId}/promote`);
  showToast("The new model is in use.");
  await refreshModels();
}

async function rollBackModel() {
  await postJson("rollback");
  showToast("The previous model is in use again.");
  await refreshModels();
}

async function downloadExport(exportType) {
  const { folder: directory, download: url, notes } = await postJson("exports", { kind: exportType });
  createElement("a", { href: url, download: "" }).click();
  showToast([`Written to ${directory}.`, ...notes].join(" "), notes.length > 0);
}

getElement("retrain").onclick = () => enqueueAction(startRetraining);
getElement("rollback").onclick = () => enqueueAction(rollBackModel);
for (const button of document.querySelectorAll("[data-export]")) {
  button.onclick = () => enqueueAction(() => downloadExport(button.dataset.export));
}
