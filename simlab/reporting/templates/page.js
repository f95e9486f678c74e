// Sorting tables, showing one case at a time, and enlarging a figure.

function sortBy(table, column, rising) {
  const heading = table.tHead.rows[0].cells[column];
  for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
  const numeric = heading.classList.contains("number");
  const rows = Array.from(table.tBodies[0].rows).sort((first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[column]);
    const order = numeric ? (a.dataset.value ?? -1e300) - (b.dataset.value ?? -1e300) : a.textContent.localeCompare(b.textContent);
    return rising ? order : -order;
  });
  for (const row of rows) row.classList.remove("part");
  table.tBodies[0].append(...rows);
}

// A sort keeps the order of equal rows, so a table's state is all its sorts in turn.
document.querySelectorAll("table.sortable").forEach((table, place) => {
  const sorts = choices[`table ${place}`] ??= [];
  for (const sort of sorts) sortBy(table, ...sort);
  for (const heading of table.tHead.rows[0].cells) {
    heading.addEventListener("click", () => {
      sorts.push([heading.cellIndex, heading.getAttribute("aria-sort") !== "ascending"]);
      sortBy(table, ...sorts.at(-1));
    });
  }
  labelCells(table);
});
document.querySelectorAll("details").forEach((fold, place) => (fold.open = choices.folds?.[place] ?? false));

// The address says what is shown: #case-2, or a heading within it.
function follow() {
  const target = document.getElementById(location.hash.slice(1));
  const view = target?.closest(".view") ?? document.getElementById(document.querySelector("main").dataset.first);
  const wasHidden = view.hidden;
  for (const other of document.querySelectorAll(".view")) other.hidden = other !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view.id}` ? "true" : null;
  if (!view.dataset.started) {
    view.dataset.started = "true";
    view.querySelectorAll(".explorer").forEach((root) => new Explorer(root));
    view.querySelectorAll(".viewer").forEach(startViewer);
  }
  if (target && wasHidden) target.focus({ preventScroll: true });
  // A step of the history that has been left before says where the reader was.
  if (history.state?.top !== undefined) scrollTo(0, history.state.top);
  else target?.scrollIntoView();
  showEnlarged();
}

// An enlarged figure is a step of the history with the same address, so Back closes it and nothing scrolls.
const dialog = document.querySelector("dialog"), figureLinks = Array.from(document.querySelectorAll("a.enlarge"));

function showEnlarged() {
  const link = figureLinks[history.state?.enlarged];
  if (!link) return dialog.close();
  const picture = link.querySelector("img");
  Object.assign(dialog.querySelector("img"), { src: picture.src, alt: picture.alt });
  dialog.querySelector("p").textContent = link.closest("figure").querySelector(".caption").textContent;
  if (!dialog.open) dialog.showModal();
}

figureLinks.forEach((link, enlarged) => link.addEventListener("click", (event) => {
  event.preventDefault();
  keepChoices();
  history.pushState({ ...history.state, enlarged }, "");
  showEnlarged();
}));
dialog.querySelector("button").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => history.state?.enlarged === undefined || dialog.open || history.back());

let resting; // Browsers limit how often the history may be written.
addEventListener("scroll", () => {
  clearTimeout(resting);
  resting = setTimeout(keepChoices, 200);
});
for (const event of ["change", "click"]) addEventListener(event, keepChoices);
addEventListener("toggle", keepChoices, true);
addEventListener("popstate", follow);
history.scrollRestoration = "manual";
const returnedTo = history.state?.top;
follow();
addEventListener("load", () => { // The pictures have their heights now.
  if (returnedTo !== undefined) scrollTo(0, returnedTo);
  else document.getElementById(location.hash.slice(1))?.scrollIntoView();
});
