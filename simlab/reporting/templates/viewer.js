// The viewer: one request's output under two policies. viewer.py says what its data holds.

const KINDS = { a: "accepted", r: "rejected", c: "corrected", b: "bonus" };
const ROW_CHARS = 240; // a longer line goes on in a new row at its next space

// The spans in rows. Rows end at the same places of the output under every policy, so the two panes stay level.
function rowsOf(run) {
  const rows = [[]];
  let chars = 0;
  for (const span of run.spans) {
    const kind = KINDS[span[0]];
    let text = "";
    for (const char of span.slice(1)) {
      text += char === "\n" ? "\u21B5" : char;
      if (kind === "rejected") continue;
      if (char === "\n" || (++chars > ROW_CHARS && char === " ") || chars > 2 * ROW_CHARS) {
        rows.at(-1).push(element("span", kind, text));
        rows.push([]);
        [text, chars] = ["", 0];
      }
    }
    if (text) rows.at(-1).push(element("span", kind, text));
  }
  if (run.cut) rows.push(["[simlab show prints the rest]"]);
  return rows.map((row) => element("span", "line", ...row));
}

function startViewer(viewer) {
  const data = JSON.parse(viewer.querySelector("script").textContent);
  const menus = Array.from(viewer.querySelectorAll("select")), [chooser, ...policies] = menus;
  const picked = choices[`${viewer.closest(".view").id} viewer`] ??= data.first;
  chooser.append(...data.requests.map((request) => new Option(request.name)));
  for (const menu of policies) menu.append(...data.policies.map((spec) => new Option(spec)));

  function show() {
    menus.forEach((menu, at) => (menu.selectedIndex = picked[at] < menu.length ? picked[at] : 0));
    const request = data.requests[chooser.selectedIndex], texts = viewer.querySelector(".texts");
    viewer.querySelector(".prompt").textContent = request.prompt || "The trace does not hold this request's prompt.";
    const lengths = policies.map((menu, side) => {
      const run = request.runs[menu.selectedIndex], rows = rowsOf(run), pane = menu.closest(".pane");
      const speedup = times(run.speedup) + MARKS[data.fidelities[menu.selectedIndex]];
      pane.querySelector(".counts").textContent = `${counted(request.tokens, "token")} in ${counted(run.rounds, "round")}, at ${speedup}`;
      pane.querySelector(".rule").replaceChildren(element("code", "", menu.value), " ", ruleOf(viewer, menu.value.split(":")[0]));
      texts.children[side].replaceChildren(...rows);
      return rows.length;
    });
    texts.style.setProperty("--rows", Math.max(...lengths));
  }

  menus.forEach((menu, at) => menu.addEventListener("change", () => {
    picked[at] = menu.selectedIndex;
    show();
  }));
  addEventListener("pageshow", show); // after Back, a browser may have set the menus itself
  show();
}
