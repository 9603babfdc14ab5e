// The behaviour of label.html. label_page.py makes its content. Names are only ever set as text, never as markup.
"use strict";

const element = (id) => document.getElementById(id);
const content = JSON.parse(element("content").textContent);
const { images, classes } = content;
const STORAGE_KEY = `uda-jax labels ${content.id}`;
const KEYS = [..."1234567890"];
// With few classes, each one always has the same key. With more, the keys go to the first classes in the list.
const hasFixedKeys = classes.length <= KEYS.length;
const namesAreKeys = classes.every(({ name }, index) => KEYS.includes(name) || isUnknown(index));

let state = {
  labels: {}, // The class that the user chose for an image, or null if they removed its label.
  position: 0, // Among all the images. It is their number once the last one is done.
  history: [], // What each step changed, so that it can be undone.
  onlyRandom: false,
  folder: "~/Downloads",
};
let listed = []; // The classes that are shown, in their order.
let highlighted = 0; // The position in `listed` that Enter chooses during a search.
let savedName = null;

// Keeping the work

function restore() {
  try {
    state = { ...state, ...JSON.parse(localStorage.getItem(STORAGE_KEY)) };
  } catch {
    element("no-storage").hidden = false;
  }
}

function remember() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(state));
  } catch {
    element("no-storage").hidden = false;
  }
}

// Labelling

function isUnknown(index) {
  return content.hasUnknown && index === classes.length - 1;
}

function labelOf(position) {
  return position in state.labels ? state.labels[position] : images[position].label;
}

function offered() {
  return [...images.keys()].filter((position) => !state.onlyRandom || images[position].isRandom);
}

function withoutLabel() {
  return offered().filter((position) => labelOf(position) === null);
}

function firstAfter(positions) {
  return positions.find((position) => position > state.position) ?? images.length;
}

function goTo(position) {
  state.position = position;
  element("search").value = "";
  element("search").blur();
  highlighted = 0;
  remember();
  draw();
}

// Gives the image a label, or none if `label` is null, and goes to `next`. `undo` reverses that.
function step(label, next, message) {
  if (state.position === images.length) return;
  state.history.push({ position: state.position, label: labelOf(state.position), message });
  if (label !== labelOf(state.position)) state.labels[state.position] = label;
  goTo(next);
}

function choose(index) {
  step(index, firstAfter(withoutLabel()), `You labelled image ${state.position + 1} as ${classes[index].name}.`);
}

function skip() {
  if (state.position === images.length) return;
  step(labelOf(state.position), firstAfter(offered()), `You skipped image ${state.position + 1}.`);
}

function clear() {
  if (state.position === images.length || labelOf(state.position) === null) return;
  step(null, state.position, `You removed the label of image ${state.position + 1}.`);
}

function undo() {
  const last = state.history.pop();
  if (!last) return;
  state.labels[last.position] = last.label;
  state.onlyRandom &&= images[last.position].isRandom;
  goTo(last.position);
}

function previous() {
  goTo(offered().findLast((position) => position < state.position) ?? state.position);
}

function goToFirstWithoutLabel() {
  goTo(withoutLabel()[0] ?? images.length);
}

// The list of classes

function folded(text) {
  return text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase().replace(/[\s_-]+/g, " ").trim();
}

// The classes whose names have all the typed words. The closest matches come first.
function matching(order, typed) {
  const query = folded(typed);
  const rank = (index) => {
    const name = foldedNames[index];
    const hasWholeWords = ` ${name} `.includes(` ${query} `);
    return [classes[index].name === typed, name === query, hasWholeWords, name.startsWith(query), true].indexOf(true);
  };
  const found = order.filter((index) => query.split(" ").every((word) => foldedNames[index].includes(word)));
  return found.sort((first, second) => rank(first) - rank(second));
}

function isSearching() {
  return document.activeElement === element("search");
}

function keyOf(index) {
  if (!hasFixedKeys) return KEYS.slice(0, 9)[listed.indexOf(index)] ?? "";
  if (!namesAreKeys) return KEYS[index];
  return isUnknown(index) ? KEYS.find((key) => !classes.some(({ name }) => name === key)) : classes[index].name;
}

function make(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function cardOf({ name, examples }, index) {
  const title = make("span", {}, make("kbd", {}), make("b", {}, name));
  const pictures = make("span", { className: "examples" }, ...examples.map((src) => make("img", { src, alt: "" })));
  const below = isUnknown(index) ? make("span", { className: "note" }, "None of the other classes") : pictures;
  return make("button", { onclick: () => choose(index) }, title, below);
}

// Drawing

function drawClasses() {
  if (state.position === images.length) return;
  const order = [...new Set([...images[state.position].likely, ...classes.keys()])];
  const typed = element("search").value;
  listed = typed.trim() ? matching(order, typed) : order;
  highlighted = Math.max(0, Math.min(highlighted, listed.length - 1));
  for (const [place, index] of listed.entries()) {
    cards[index].querySelector("kbd").textContent = isSearching() ? "" : keyOf(index);
    cards[index].classList.toggle("given", index === labelOf(state.position));
    cards[index].classList.toggle("highlighted", isSearching() && place === highlighted);
  }
  // Moving a card between the press and the release of a mouse button would lose the click.
  const list = element("classes");
  if (list.children.length !== listed.length || listed.some((index, place) => list.children[place] !== cards[index])) {
    list.replaceChildren(...listed.map((index) => cards[index]));
    list.scrollTop = 0;
  }
  element("no-match").hidden = listed.length > 0;
}

function aboutImage() {
  const label = labelOf(state.position);
  const given = label === null ? "" : ` Its label is ${classes[label].name}.`;
  const order = images[state.position].isRandom
    ? "It was drawn at random to measure the accuracy, so the model's opinion is hidden. Label it even if it is hard."
    : "The model's likeliest classes come first. If you cannot tell, skip the image.";
  return `Image ${state.position + 1} of ${images.length}.${given} ${order}`;
}

function draw() {
  const positions = offered();
  const left = withoutLabel().length;
  const isAtEnd = state.position === images.length;
  const total = labelledCount();
  element("count").textContent = `${positions.length - left} of ${positions.length} labelled`;
  element("only-random").checked = state.onlyRandom;
  element("last").textContent = state.history.at(-1)?.message ?? "";
  element("work").hidden = isAtEnd;
  element("end").hidden = !isAtEnd;
  element("again").hidden = !left;
  element("summary").textContent = images.length
    ? `You have labelled ${total} of the ${images.length} images.${total ? " Press Enter to save the labels." : ""}`
    : "This run has no images left to label.";
  element("save").disabled = !total;
  element("undo").disabled = !state.history.length;
  element("skip").disabled = isAtEnd;
  element("clear").disabled = isAtEnd || labelOf(state.position) === null;
  element("previous").disabled = !positions.some((position) => position < state.position);
  for (const [position, mark] of marks.entries()) {
    mark.hidden = !positions.includes(position);
    mark.classList.toggle("labelled", labelOf(position) !== null);
    mark.classList.toggle("current", position === state.position);
  }
  if (!isAtEnd) {
    element("picture").src = images[state.position].picture;
    element("about").textContent = aboutImage();
  }
  drawClasses();
  drawCommand();
}

// Saving

function labelledCount() {
  return images.filter((_, position) => labelOf(position) !== null).length;
}

// Every cell is already quoted, and protected from being run as a spreadsheet's formula.
function csv() {
  const lines = content.lines.map((cells) => [...cells]);
  for (const [position, label] of Object.entries(state.labels)) {
    lines[images[position].line][content.labelColumn] = label === null ? "" : classes[label].cell;
  }
  return [content.header, ...lines].map((cells) => `${cells.join(",")}\r\n`).join("");
}

// Six digits of the FNV-1a hash of the labels. Other labels so get another file name and another workdir. With one
// name for all, a browser would rename the second file, and the command would read the first.
function fingerprint() {
  let hash = 0x811c9dc5;
  for (const character of content.id + csv()) hash = Math.imul(hash ^ character.codePointAt(0), 0x01000193);
  return (hash >>> 8).toString(16).padStart(6, "0");
}

function fileName() {
  return `labels-${fingerprint()}.csv`;
}

function save() {
  if (!labelledCount()) return;
  savedName = fileName();
  const href = URL.createObjectURL(new Blob([csv()], { type: "text/csv" }));
  make("a", { href, download: savedName }).click();
  drawCommand();
  element("saved").scrollIntoView({ block: "nearest" });
}

function quoted(word) {
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
}

// The command is shown only while the saved file holds the labels as they are now.
function drawCommand() {
  element("saved").hidden = savedName !== fileName();
  const { start, labelled, workdir, note } = content.command;
  const file = `${(state.folder.trim() || ".").replace(/\/+$/, "")}/${savedName}`;
  const flags = [
    `--config.data.target_labelled=${[...labelled, file].join(",")}`,
    `--workdir=${workdir}-labelled-${fingerprint()}`,
  ];
  element("file-name").textContent = savedName;
  element("command-note").textContent = note;
  element("command").textContent = [start, ...flags.map(quoted)].join(" \\\n  ");
  element("copy").textContent = "Copy the command";
}

async function copyCommand() {
  getSelection().selectAllChildren(element("command"));
  try {
    await navigator.clipboard.writeText(element("command").textContent);
    element("copy").textContent = "Copied";
  } catch {
    element("copy").textContent = "Press Ctrl+C to copy it";
  }
}

// Keys

function moveHighlight(change) {
  highlighted += change;
  drawClasses();
  cards[listed[highlighted]]?.scrollIntoView({ block: "nearest" });
}

function actionInSearch(key) {
  return {
    Enter: () => listed.length && choose(listed[highlighted]),
    Escape: () => goTo(state.position),
    ArrowDown: () => moveHighlight(1),
    ArrowUp: () => moveHighlight(-1),
  }[key];
}

function actionOf(event) {
  const { key, target } = event;
  const isAtEnd = state.position === images.length;
  if (event.isComposing || target === element("folder")) return undefined;
  if (event.ctrlKey || event.metaKey) return { s: save, z: isSearching() ? undefined : undo }[key];
  if (isSearching()) return actionInSearch(key);
  // A button or the switch that was reached with Tab keeps its usual keys.
  if (event.altKey || ([" ", "Enter"].includes(key) && target.matches("button, input"))) return undefined;
  if (KEYS.includes(key)) {
    const index = listed.find((each) => keyOf(each) === key);
    return () => index !== undefined && choose(index);
  }
  return {
    " ": skip,
    ArrowRight: skip,
    ArrowLeft: previous,
    Backspace: undo,
    Delete: clear,
    Enter: isAtEnd ? save : undefined,
    "/": () => element("search").focus(),
  }[key];
}

function onKey(event) {
  const action = actionOf(event);
  if (action) {
    event.preventDefault();
    // A key that is held down must not label a row of images unseen.
    if (!event.repeat || event.key.startsWith("Arrow")) action();
  } else if (/^\S$/u.test(event.key) && !(event.ctrlKey || event.metaKey) && event.target !== element("folder")) {
    element("search").focus(); // The browser then types the character there.
  }
}

// The start

const foldedNames = classes.map(({ name }) => folded(name));
const cards = classes.map(cardOf);
const marks = images.map((_, position) =>
  make("button", { title: `Image ${position + 1}`, tabIndex: -1, onclick: () => goTo(position) }),
);
const examples = Math.max(1, ...classes.map((each) => each.examples.length));
element("classes").style.setProperty("--examples", examples);
element("classes").style.setProperty("--card", examples > 3 ? "100%" : `${[130, 190, 200][examples - 1]}px`);
element("strip").append(...marks);

for (const [id, action] of Object.entries({ save, skip, undo, clear, previous })) element(id).onclick = action;
element("again").onclick = goToFirstWithoutLabel;
element("copy").onclick = copyCommand;
element("only-random").onchange = ({ target }) => {
  state.onlyRandom = target.checked;
  goToFirstWithoutLabel();
};
element("folder").oninput = ({ target }) => {
  state.folder = target.value;
  remember();
  drawCommand();
};
element("search").oninput = () => {
  highlighted = 0;
  drawClasses();
};
element("search").onfocus = element("search").onblur = drawClasses;
document.addEventListener("keydown", onKey);
// After a click with the mouse, Space must skip, and not press the same button again.
document.addEventListener("click", ({ detail }) => {
  if (detail && document.activeElement.matches("button, [type=checkbox]")) document.activeElement.blur();
});
// Another tab with the same page must not overwrite this one's work.
window.addEventListener("storage", ({ key }) => {
  if (key !== STORAGE_KEY) return;
  restore();
  draw();
});

state.position = withoutLabel()[0] ?? images.length;
restore();
element("folder").value = state.folder;
draw();
