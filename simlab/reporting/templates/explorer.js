// The what-if explorer. explorer.py and repricing.py say what its data holds.

const FLAGS = { draft_ms: "--draft-ms", target_ms: "--target-ms", verify_token_ms: "--verify-token-ms", overhead_ms: "--overhead-ms" };
// A slider reaches three times the profile's own value, and at least this share of the target's pass.
const REACH = { draft_ms: 0.5, target_ms: 3, verify_token_ms: 0.2, overhead_ms: 0.5 };
const FACTS = 7; // the numbers of a row that stand before its factors

const termsOf = (c) => [1, c.draft_ms, c.target_ms, c.verify_token_ms, c.overhead_ms, (c.draft_ms * c.verify_token_ms) / c.target_ms];
const fastest = (rows) => rows.reduce((best, row) => (row.speedup > best.speedup ? row : best), rows[0]);
const milliseconds = (value) => String(+value.toPrecision(4));
const quoted = (word) => (/^[\w.,:=+/-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

// Each setting of a view, with its speedup at these costs. Its range is rough if they are not the profile's own.
function priced(data, view, costs, isRough = false) {
  view.numbers ??= new Float32Array(Uint8Array.from(atob(view.rows), (char) => char.charCodeAt(0)).buffer);
  const terms = termsOf(costs), width = FACTS + view.terms.length, rows = [];
  const plainMs = view.plain.reduce((sum, factor, at) => sum + factor * terms[at], 0);
  for (let start = 0; start < view.numbers.length; start += width) {
    const [setting, fidelity, tokensPerRound, ...shares] = view.numbers.subarray(start, start + FACTS);
    const [lowShare, highShare] = shares.slice(isRough ? 2 : 0), factors = view.numbers.subarray(start + FACTS, start + width);
    const [spec, name, role] = data.settings[setting];
    const speedup = plainMs / factors.reduce((sum, factor, at) => sum + factor * terms[view.terms[at]], 0);
    const length = role === "static" ? Number(spec.split("=")[1]) : null;
    rows.push({ spec, name, role, length, speedup, low: speedup * lowShare, high: speedup * highShare, isRough, tokensPerRound, fidelity: Object.keys(MARKS)[fidelity] });
  }
  return rows;
}

function rangeText(row) {
  return row.low.toPrecision(3) === row.high.toPrecision(3) ? "if these times hold" : `${row.isRough ? "about " : ""}${ends(row)}`;
}

const fixedLengths = (rows) => rows.filter((row) => row.role === "static").sort((a, b) => a.length - b.length);

// Lengths as a grid, such as 1..16/20.
function gridOf(lengths) {
  const runs = [];
  for (const length of lengths) {
    if (runs.at(-1)?.[1] === length - 1) runs.at(-1)[1] = length;
    else runs.push([length, length]);
  }
  return runs.map(([low, high]) => (low === high ? low : `${low}..${high}`)).join("/");
}

// The page holds no path. Opened as a file, it knows where its manifest is.
function manifestPath() {
  if (location.protocol !== "file:" || location.host) return "manifest.json";
  return decodeURIComponent(new URL("manifest.json", location.href).pathname).replace(/^\/(?=[A-Za-z]:\/)/, "");
}

class Explorer {
  constructor(root) {
    this.root = root;
    this.data = JSON.parse(document.getElementById(root.dataset.source).textContent);
    this.start = { profile: Number(root.dataset.profile), group: 0, batch_size: this.data.batch_size };
    // `moved` holds the costs that the reader has set. The others are the profile's.
    this.state = choices[`${root.closest(".view").id} explorer`] ??= { ...this.start, moved: {} };
    if (!this.viewOf(this.state)) Object.assign(this.state, this.start);
    for (const name of Object.keys(this.start)) {
      this.find(`[name=${name}]`).addEventListener("change", (event) => this.pick(name, Number(event.target.value)));
    }
    for (const slider of root.querySelectorAll(".slider")) {
      for (const input of slider.querySelectorAll("input")) {
        input.disabled = slider.dataset.cost === "draft_ms" && !this.data.pays_drafter;
        input.addEventListener("input", () => {
          if (!input.validity.valid) return;
          this.state.moved[slider.dataset.cost] = input.valueAsNumber;
          this.show(input);
        });
        input.addEventListener("change", () => this.show()); // puts back the last good value
      }
    }
    this.find(".reset").addEventListener("click", () => {
      Object.assign(this.state, this.start, { moved: {} });
      this.show();
    });
    this.find(".copy").addEventListener("click", () => {
      getSelection().selectAllChildren(this.find(".command code"));
      document.execCommand("copy");
    });
    this.find(".methods").addEventListener("toggle", () => this.show());
    new ResizeObserver(() => this.draw()).observe(root);
    this.show();
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  viewOf({ profile, group, batch_size }) {
    return this.data.views[[profile, group, batch_size].join()];
  }

  pick(name, value) {
    this.state[name] = value;
    if (name === "profile") this.state.moved = {};
    this.show();
  }

  get profile() {
    return this.data.profiles[this.state.profile];
  }

  get costs() {
    const stated = this.profile.costs, moved = this.state.moved, scale = (moved.target_ms ?? stated.target_ms) / stated.target_ms;
    return { ...stated, verify_token_ms: stated.verify_token_ms * scale, ...moved };
  }

  // Whether the profile's timings of this batch size are worked out from those of other sizes.
  isUntimed(size) {
    return !this.profile.timed.includes(size);
  }

  showMenus() {
    const { data, state, start } = this;
    // A choice never changes another. One that the page has no figures for, beside the others, cannot be made.
    const fill = (name, options) => {
      this.find(`[name=${name}]`).replaceChildren(...options.filter(([value]) => this.viewOf({ ...start, [name]: value }) || this.viewOf({ ...state, [name]: value })).map(([value, text]) => {
        const disabled = !this.viewOf({ ...state, [name]: value });
        return Object.assign(new Option(text + (disabled ? " (no figures with the other choices)" : ""), value), { disabled });
      }));
      this.find(`[name=${name}]`).value = state[name];
    };
    const note = (profile, place) => (place === start.profile ? " (present)" : profile.case ? "" : " (bundled)");
    fill("profile", data.profiles.map((one, profile) => [profile, one.name + note(one, profile)]));
    fill("group", data.groups.map((one, group) => [group, `${one.name ?? "All"} (${one.requests})`]));
    fill("batch_size", data.batch_sizes.map((size) => [size, size + (this.isUntimed(size) ? " (not timed)" : "")]));
  }

  showSliders(inUse) {
    const stated = this.profile.costs, costs = this.costs;
    for (const slider of this.root.querySelectorAll(".slider")) {
      const name = slider.dataset.cost, [box, range] = slider.querySelectorAll("input");
      const reach = Math.max(3 * stated[name], REACH[name] * stated.target_ms), step = +roundStep(reach / 250).toPrecision(1);
      if (range !== inUse) {
        Object.assign(range, { min: name === "target_ms" ? step : 0, max: +(Math.ceil(reach / step) * step).toPrecision(6), step });
        range.value = costs[name];
      }
      if (box !== inUse) box.value = this.state.moved[name] ?? milliseconds(costs[name]);
      slider.querySelector(".present").style.left = `${(100 * (stated[name] - range.min)) / (range.max - range.min)}%`;
      slider.querySelector(".stated").textContent = box.disabled ? "" : `The profile has ${milliseconds(stated[name])} ms.`;
    }
  }

  speedupText(row) {
    const guessed = this.profile.estimated || this.isUntimed(this.state.batch_size);
    return times(row.speedup) + MARKS[guessed ? "estimated" : row.fidelity];
  }

  // Whether nothing differs from a case of the report, whose own choice of policy then stands.
  get isReported() {
    const { state, data } = this;
    return Boolean(this.profile.chosen) && !state.group && state.batch_size === data.batch_size && !Object.keys(state.moved).length;
  }

  showFinding(leaders) {
    const fixed = fastest(this.curve), before = fastest(this.present), shown = [fixed, ...this.levels], about = [];
    const top = (this.isReported && shown.find((row) => row.name === this.profile.winner)) || fastest(shown);
    const lines = [top, ...shown.filter((row) => row !== top)].map((row) => {
      const figure = element("span", `best-${row.role}`, this.speedupText(row));
      Object.assign(figure.dataset, { policy: row.spec, value: row.speedup });
      const kind = { static: "fixed length", dynamic: "dynamic policy", tree: "tree" }[row.role];
      const name = row === fixed ? counted(row.length, "token") : element("code", "", row.spec);
      const lead = row !== top ? `Next, a ${kind}` : this.isReported ? `The report's choice, a ${kind}` : `Fastest here, a ${kind}`;
      return [`${lead}: `, name, ", at ", figure, ` (${rangeText(row)}).`];
    });
    for (const row of this.levels) {
      const gain = Number((100 * (row.speedup / fixed.speedup - 1)).toFixed(1));
      const against = gain ? `${Math.abs(gain).toFixed(1)}% ${gain > 0 ? "faster" : "slower"} than` : "level with";
      about.push(`On these prompts, ${row.name} is ${against} the best fixed length. Its rule: ${ruleOf(this.root, row.name)}`);
    }
    const winner = this.data.profiles[this.start.profile].winner;
    if (!this.isReported && this.data.reads_costs.includes(winner)) about.push(`The report's choice, ${winner}, reads the costs, so it cannot be priced again here.`);
    if (before && this.isMoved) about.push(`On the present hardware, the best fixed length is ${before.length}, at ${times(before.speedup)} (${rangeText(before)}).`);
    if (leaders[0].speedup <= 1) lines.unshift([`Speculation ${leaders[0].high <= 1 ? "does not" : "is not expected to"} pay at these costs.`]);
    this.find(".finding").replaceChildren(...lines.map((line) => element("span", "line", ...line)));
    this.find(".about").textContent = about.join(" ");
  }

  showTables(leaders) {
    const fill = (selector, rows, cellsOf) => {
      const table = this.find(selector);
      table.tBodies[0].replaceChildren(...rows.map((row) => {
        const made = element("tr", "", ...cellsOf(row));
        Object.assign(made.dataset, { policy: row.spec, value: row.speedup });
        return made;
      }));
      labelCells(table);
    };
    const number = (text) => element("td", "number", text);
    fill(".ranking", leaders, (row) => [
      element("td", "text", row.name, element("span", "small line", ruleOf(this.root, row.name))),
      element("td", "text", row.spec.slice(row.name.length + 1).replaceAll(",", ", ")),
      number(this.speedupText(row)),
      number(rangeText(row)),
      number(row.tokensPerRound.toFixed(2)),
    ]);
    fill(".lengths", this.curve, (row) => {
      const before = this.present.find((one) => one.length === row.length);
      return [element("td", "text", row.length), number(this.speedupText(row)), number(rangeText(row)), number(before ? `${times(before.speedup)} (${rangeText(before)})` : "n/a")];
    });
  }

  command(leaders) {
    const { data, state, profile } = this;
    const words = ["simlab", "sweep", manifestPath(), "--case", profile.case ?? data.profiles[this.start.profile].case];
    if (!profile.case) words.push("--hardware", profile.name);
    for (const [name, flag] of Object.entries(FLAGS)) if (name in state.moved) words.push(flag, state.moved[name]);
    if (state.group) words.push("--group", data.groups[state.group].name);
    if (state.batch_size !== data.batch_size) words.push("--batch-size", state.batch_size);
    words.push("--policy", `static:k=${gridOf(this.curve.map((row) => row.length))}`);
    for (const row of this.find(".methods").open ? leaders : this.levels) if (row.role !== "static" && !data.without_file.includes(row.name)) words.push("--policy", row.spec);
    if (data.runs_code) words.push("--run-code");
    return words.map(String).map(quoted).join(" ");
  }

  // `inUse` is the control that the reader is typing in or dragging, which is left as it is.
  show(inUse) {
    const { data, state, start } = this, view = this.viewOf(state), chosen = this.isReported ? this.profile.chosen : [];
    const rows = [...chosen, ...priced(data, view, this.costs, Object.keys(state.moved).length > 0)];
    const presentView = this.viewOf({ ...state, profile: start.profile });
    const names = [...new Set(rows.map((row) => row.name))];
    const leaders = names.map((name) => chosen.find((row) => row.name === name) ?? fastest(rows.filter((row) => row.name === name))).sort((a, b) => b.speedup - a.speedup);
    this.isMoved = state.profile !== start.profile || Object.keys(state.moved).length > 0;
    this.curve = fixedLengths(rows);
    this.present = presentView ? fixedLengths(priced(data, presentView, data.profiles[start.profile].costs)) : [];
    this.levels = ["dynamic", "tree"].map((role) => [...chosen, ...leaders].find((row) => row.role === role)).filter(Boolean);
    this.showMenus();
    this.showSliders(inUse);
    this.showFinding(leaders);
    this.showTables(leaders);
    this.draw();
    for (const role of ["dynamic", "tree"]) this.find(`.legend .of-${role}`).hidden = !this.levels.some((row) => row.role === role);
    this.find(".legend .of-present").hidden = !this.isMoved || !presentView;
    this.find(".legend .of-static").textContent = this.isMoved ? "fixed lengths, at these costs" : "fixed lengths, on the present hardware";
    const all = counted(data.settings.length, "setting");
    this.find(".tried").textContent = view.tried < data.settings.length ? `${view.tried.toLocaleString("en")} of the ${all}` : all;
    this.find(".fitted").hidden = !state.group;
    const unsaid = view.notes.filter((place) => !data.profiles[start.profile].said.includes(place));
    this.find(".caveats").replaceChildren(...unsaid.map((place) => element("p", "note small", ...prose(data.notes[place]))));
    this.find(".where").textContent = manifestPath() === "manifest.json" ? "Run it in the report's folder." : "";
    this.find(".command code").textContent = this.command(leaders);
  }

  draw() {
    drawCurve(this.find(".curve"), this.curve, this.isMoved ? this.present : [], this.levels);
  }
}
