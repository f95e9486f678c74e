// The explorer's picture: speedup against the fixed draft length.

function shape(tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.textContent = text;
  return made;
}

// The least of 1, 2 or 5 times a power of ten that is no smaller than `size`.
function roundStep(size) {
  const power = 10 ** Math.floor(Math.log10(size));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= size * 0.999);
}

// `curve` and `present` are rows of fixed lengths. `levels` are the rows that get a line across.
function drawCurve(svg, curve, present, levels) {
  const width = svg.clientWidth, height = svg.clientHeight;
  if (!width) return;
  const left = 44, right = width - 14, top = 18, bottom = height - 40;
  const speedups = [1, ...[...curve, ...present, ...levels].map((row) => row.speedup)];
  speedups.push(...curve.flatMap((row) => [row.low, row.high]));
  const highest = Math.max(...speedups) * 1.04, lowest = Math.max(Math.min(...speedups) - 0.12 * highest, 0);
  const y = (speedup) => bottom - ((bottom - top) * (speedup - lowest)) / (highest - lowest);
  // Lengths stand at even spaces, and the line is broken where some are skipped.
  const lengths = curve.map((row) => row.length), space = (right - left) / lengths.length;
  const x = (length) => left + space * (lengths.indexOf(length) + 0.5);
  const path = (rows) => rows.filter((row) => lengths.includes(row.length))
    .map((row, at, all) => `${all[at - 1]?.length === row.length - 1 ? "L" : "M"}${x(row.length)},${y(row.speedup)}`).join("");
  const across = (speedup, name) => shape("line", { x1: left, x2: right, y1: y(speedup), y2: y(speedup), class: name });
  const parts = [], step = roundStep((highest - lowest) / 7);
  for (let tick = Math.ceil(lowest / step); tick * step <= highest; tick++) {
    parts.push(across(tick * step, "grid"));
    parts.push(shape("text", { x: left - 6, y: y(tick * step) + 4, "text-anchor": "end" }, `${+(tick * step).toPrecision(3)}\u00D7`));
  }
  parts.push(across(1, "plain"), shape("text", { x: left + 4, y: y(1) + 14 }, "no speculation"));
  const every = Math.ceil(20 / space);
  lengths.forEach((length, at) => {
    if ((lengths.length - 1 - at) % every === 0) {
      parts.push(shape("text", { x: x(length), y: bottom + 16, "text-anchor": "middle" }, length));
    }
  });
  parts.push(shape("text", { x: (left + right) / 2, y: height - 4, "text-anchor": "middle" }, "Fixed draft length, in tokens"));
  for (const row of curve) {
    parts.push(shape("rect", { x: x(row.length) - space / 2, y: y(row.high), width: space, height: y(row.low) - y(row.high), class: "range" }));
  }
  parts.push(shape("path", { d: path(present), class: "of-present" }));
  for (const row of present.filter((one) => lengths.includes(one.length))) {
    parts.push(shape("circle", { cx: x(row.length), cy: y(row.speedup), r: 2, class: "of-present" }));
  }
  parts.push(...levels.map((row) => across(row.speedup, `of-${row.role}`)));
  parts.push(shape("path", { d: path(curve), class: "of-static" }));
  const best = fastest(curve);
  for (const row of curve) {
    const dot = shape("circle", { cx: x(row.length), cy: y(row.speedup), r: row === best ? 6 : 3, class: "of-static" });
    dot.append(shape("title", {}, `${row.spec}: ${times(row.speedup)}, ${ends(row)}`));
    parts.push(dot);
  }
  svg.replaceChildren(...parts);
}
