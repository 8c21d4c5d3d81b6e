// The card list, the selection, and the requests that change labels. Labels and counts come only from the server.

import { Card } from "./card.js";
import { createElement, getElement, getFormValues, setSelectOptions } from "./dom.js";
import { formatCount, formatInteger, formatName } from "./format.js";
import { bindFilters, bindShortcuts } from "./input.js";
import { CLASS_KEYS, promptClassName, renderPalette, renderSavedLabels, resolveClassName } from "./palette.js";

/** The next page is fetched when the selection is within this many cards of the end. */
const PREFETCH_CARD_COUNT = 5;
const BUTTON_ID_BY_KEY = { n: "new", x: "never", s: "skip", c: "clear", u: "undo", "ctrl+z": "undo" };
const CONFLICT_STATUS = 409;

const filters = getElement("filters");
let cards = [];
/** The index of the selected card, or `cards.length` after the last card. */
let currentIndex = 0;
/** The index of the chip that the keyboard has selected on that card, or -1. */
let currentChipIndex = -1;
/** The number of cards that matched the filters when the list was loaded. */
let matchingCount = 0;
let isFullyFetched = false;
/** The server's latest `ReviewSummary`. */
let summary;
/** The card and the server's undo token for each change. */
let undoStack = [];
let taskQueue = Promise.resolve();
let failureCount = 0;

const getPalette = (card) => summary.palettes.find(({ modality }) => modality === card?.modality);
const showNotice = (...parts) => getElement("notice").replaceChildren(...parts);

/** Run tasks in order, so that keys typed ahead apply to the intended cards. A failure cancels the queued tasks. */
function enqueueTask(task) {
  const previousFailureCount = failureCount;
  taskQueue = taskQueue.then(async () => {
    if (failureCount !== previousFailureCount) return;
    try {
      await task();
      getElement("error").hidden = true;
    } catch (error) {
      failureCount += 1;
      showNotice();
      Object.assign(getElement("error"), { textContent: formatName(error.message), hidden: false });
    }
    if (summary) renderPage();
  });
}

/** Send a request, and apply the summary and the card state in its response, even if it reports an error. */
async function requestJson(path, change) {
  const response = await fetch(path, change && { method: "PUT", body: JSON.stringify(change) }).catch(() => {
    throw new Error("There is no answer from chipnode review. Start it again, and reload to see what is saved.");
  });
  const isJson = response.headers.get("content-type") === "application/json";
  const body = isJson ? await response.json() : { error: await response.text() };
  summary = body.summary ?? summary;
  if (body.card) cards.find((card) => card.key === body.card.key)?.showState(body.card);
  if (!response.ok) throw new Error(`Not done: ${body.error}`, { cause: response.status });
  return body;
}

function fetchCards(afterKey) {
  const { start, end, ...query } = getFormValues(filters);
  if (start) query.start_ms = new Date(start).getTime();
  // `end_ms` is exclusive, so add one second to include the selected second.
  if (end) query.end_ms = new Date(end).getTime() + 1000;
  if (afterKey) query.after = afterKey;
  return requestJson(`cards?${new URLSearchParams(query)}`);
}

async function loadFirstPage() {
  const page = await fetchCards();
  cards = [];
  matchingCount = page.count;
  getElement("cards").replaceChildren();
  setSelectOptions(filters.elements.sensor, summary.sensors);
  for (const option of filters.elements.sensor.options) option.label = formatName(option.text);
  appendCards(page.cards);
  await selectCard(0, false);
}

const loadNextPage = async () => appendCards((await fetchCards(cards.at(-1).key)).cards);

function appendCards(cardStates) {
  for (const card of cardStates.map((state) => new Card(state))) {
    card.element.addEventListener("click", ({ target }) =>
      enqueueTask(async () => {
        if (!cards.includes(card)) return;
        await selectCard(cards.indexOf(card), false);
        if (target.dataset.chipId) await toggleChip(card, target.dataset.chipId);
      }),
    );
    cards.push(card);
    getElement("cards").append(card.element);
  }
  isFullyFetched = cardStates.length === 0 || cards.length >= matchingCount;
}

async function selectCard(index, shouldScroll = true) {
  currentIndex = Math.max(0, Math.min(index, cards.length));
  currentChipIndex = -1;
  if (!isFullyFetched && currentIndex + PREFETCH_CARD_COUNT >= cards.length) await loadNextPage();
  renderPage();
  if (shouldScroll) (cards[currentIndex]?.element ?? getElement("end")).scrollIntoView({ block: "center" });
}

/** Queue `action` for the selected card. A card that is out of view is only scrolled to, so none changes unseen. */
function enqueueCardAction(action) {
  enqueueTask(async () => {
    const card = cards[currentIndex];
    if (!card) return showNotice("No card is selected.");
    const { top, bottom } = card.element.getBoundingClientRect();
    const isAbove = bottom < getElement("top").getBoundingClientRect().bottom;
    if (!isAbove && top < document.querySelector("footer").getBoundingClientRect().top) return action(card);
    await selectCard(currentIndex);
    throw new Error("Not done: the selected card was out of view. Check it, and try again.");
  });
}

async function changeCard(card, change) {
  const { undo_token: token } = await requestJson("labels", { key: card.key, version: card.version, ...change });
  undoStack.push({ card, token });
  showCardNotice("Saved", card);
}

function showCardNotice(verb, card) {
  const chipText = card.hasSavedChips ? ` (${formatCount(card.includedChipIds.length, "chip")})` : "";
  const labelElement = createElement("b", card.labelText || "no label");
  showNotice(`${verb}. `, createElement("bdi", card.title), ": ", labelElement, chipText);
}

async function labelCard(card, kind, name = "") {
  await changeCard(card, { type: "save", label: { kind, name }, chip_ids: card.includedChipIds });
  await selectCard(currentIndex + 1);
}

async function toggleChip(card, chipId) {
  if (!card.hasSavedChips) return card.toggleUnsavedChip(chipId);
  const chipIds = new Set(card.includedChipIds).symmetricDifference(new Set([chipId]));
  await changeCard(card, { type: "save", chip_ids: [...chipIds] });
}

async function undoChange() {
  if (!undoStack.length) return showNotice("Nothing to undo on this page. To change an earlier label, show all cards.");
  const entry = undoStack.pop();
  const body = await requestJson("labels", { type: "undo", key: entry.card.key, token: entry.token }).catch((error) => {
    if (error.cause !== CONFLICT_STATUS) undoStack.push(entry);
    throw error;
  });
  // A filter change rebuilds the list, so the card is looked up by key, and may be absent.
  const findIndex = () => cards.findIndex((card) => card.key === entry.card.key);
  if (findIndex() < 0) await loadFirstPage();
  await selectCard(findIndex());
  entry.card.showState(body.card);
  showCardNotice("Undone", entry.card);
}

async function renameClass(modality, name, newName) {
  await requestJson("labels", { type: "rename", modality, name, new_name: newName });
  // Undoing an earlier change would restore the old name.
  undoStack = [];
  await loadFirstPage();
  showNotice("Renamed ", createElement("b", formatName(name)), " to ", createElement("b", formatName(newName)));
}

function renderPage() {
  const card = cards[currentIndex];
  const positionText = card
    ? `Card ${formatInteger(currentIndex + 1)} of ${formatInteger(matchingCount)}`
    : formatCount(matchingCount, "card");
  const doneText = `${formatInteger(summary.done_count)} of ${formatInteger(summary.card_count)} done`;
  getElement("progress").textContent = `${positionText} · ${doneText}`;
  getElement("more").hidden = isFullyFetched;
  getElement("finished").hidden = !isFullyFetched;
  for (const listedCard of cards) listedCard.element.ariaCurrent = listedCard === card;
  card?.showSelectedChip(currentChipIndex);
  renderPalette(getPalette(card));
  renderSavedLabels(summary);
}

function handleKey(key) {
  const cardOffset = { arrowup: -1, arrowdown: 1 }[key];
  const chipOffset = { arrowleft: -1, arrowright: 1 }[key];
  if (cardOffset) enqueueTask(() => selectCard(currentIndex + cardOffset));
  else if (chipOffset) enqueueCardAction((card) => selectChip(card, currentChipIndex + chipOffset));
  else if (key === "e") enqueueCardAction(toggleSelectedChip);
  else if (Object.hasOwn(BUTTON_ID_BY_KEY, key)) getElement(BUTTON_ID_BY_KEY[key]).click();
  else if (CLASS_KEYS.includes(key)) enqueueCardAction((card) => labelCardByKey(card, key));
  else return false;
  return true;
}

function selectChip(card, index) {
  currentChipIndex = Math.max(0, Math.min(index, card.chipIds.length - 1));
}

function toggleSelectedChip(card) {
  const chipId = card.chipIds[currentChipIndex];
  return chipId ? toggleChip(card, chipId) : showNotice("Select a chip with ← or → first.");
}

/** The class is looked up in the queue, because an earlier task may add it, or select a card of another modality. */
function labelCardByKey(card, key) {
  const paletteClass = getPalette(card)?.classes.find(({ index }) => CLASS_KEYS[index] === key);
  if (!paletteClass) throw new Error(`Not done: no class has the key ${key}.`);
  return labelCard(card, "class", paletteClass.name);
}

const clickHandlers = {
  new: () =>
    promptClassName("Class", "", (name) =>
      enqueueCardAction((card) => labelCard(card, "class", resolveClassName(getPalette(card), name))),
    ),
  never: () => enqueueCardAction((card) => labelCard(card, "never")),
  skip: () => enqueueCardAction((card) => labelCard(card, "skip")),
  clear: () => enqueueCardAction((card) => changeCard(card, { type: "clear" })),
  undo: () => enqueueTask(undoChange),
  more: () => enqueueTask(loadNextPage),
  classes: ({ target }) => {
    const name = target.closest("button")?.dataset.className;
    const modality = cards[currentIndex]?.modality;
    // A queued task may select a card of another modality, to which the clicked class does not belong.
    if (name) enqueueCardAction((card) => card.modality === modality && labelCard(card, "class", name));
  },
  saved: ({ target }) => {
    const { rename: name, modality } = target.dataset;
    if (name) promptClassName("New name", name, (text) => enqueueTask(() => renameClass(modality || null, name, text)));
  },
};
for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).addEventListener("click", handler);
bindShortcuts(handleKey);
bindFilters(() => enqueueTask(loadFirstPage));
enqueueTask(loadFirstPage);
