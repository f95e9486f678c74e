// What the page's scripts share. Users' text enters the page as text nodes alone, never as markup.

const MARKS = { exact: "", bounded: " (bounded)", estimated: " (estimated)" };

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const times = (speedup) => `${speedup.toPrecision(3)}\u00D7`;
const ends = (row) => `${row.low.toPrecision(3)} to ${row.high.toPrecision(3)}`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function ruleOf(inside, name) {
  return JSON.parse(inside.closest(".view").dataset.rules)[name]?.rule ?? "";
}

// On a narrow screen each row of a table becomes a card, in which a cell shows its own heading.
function labelCells(table) {
  const headings = Array.from(table.tHead.rows[0].cells, (cell) => cell.textContent);
  for (const cell of table.querySelectorAll("td")) cell.dataset.label = headings[cell.cellIndex];
}

// A note, in which backticks mark code. page.py does the same.
const prose = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? element("code", "", part) : part));

// The reader's choices are kept with the browser's history, so that Back finds them as they were left.
const choices = history.state?.choices ?? {};

function keepChoices() {
  choices.folds = Array.from(document.querySelectorAll("details"), (fold) => fold.open);
  history.replaceState({ ...history.state, choices, top: scrollY }, "");
}
