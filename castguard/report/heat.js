// A table's relative errors as a map: its rows run left to right, its columns top to bottom.

const BAND_HEIGHT = 28;
// From 1e-5 to 1, a colour for each power of ten. Small errors fade into a light or a dark page.
const HEAT_COLOURS = [
  [110, 160, 210, 0.2], [80, 180, 160, 0.4], [245, 205, 80, 0.7],
  [245, 150, 55, 1], [222, 62, 48, 1], [160, 16, 66, 1],
];
const LEAST_DECADE = -5;
const MISMATCH_COLOUR = "rgb(150 60 220)";

function heatColour(error) {
  if (error === Infinity) return MISMATCH_COLOUR;
  const place = clamp(Math.log10(error) - LEAST_DECADE, 0, HEAT_COLOURS.length - 1);
  const [below, above] = [HEAT_COLOURS[Math.floor(place)], HEAT_COLOURS[Math.ceil(place)]];
  return `rgb(${below.map((part, i) => part + (above[i] - part) * (place % 1)).join()})`;
}

function heatKey(error) {
  return element("i", { class: "key", style: `background: ${heatColour(error)}` });
}

class HeatMap {
  // `bands` are the table's columns of errors, as {index, title}. `open` shows a row in the table.
  constructor(bands, open) {
    Object.assign(this, { bands, rows: [], errors: [], cursor: null });
    this.canvas = element("canvas", {
      tabindex: 0, role: "application", style: `height: ${bands.length * BAND_HEIGHT}px`,
      "aria-label": "Heat map of errors. The arrow keys move along it; Enter opens a tensor.",
    });
    this.readout = element("output", { class: "readout" });
    const titles = bands.map(({ title }) => element("li", { title }, title));
    const map = element("div", { class: "heat-map" }, element("ol", {}, ...titles), this.canvas);
    this.root = element("div", {}, map, this.#legend(), this.readout);

    const openCursor = () => this.rows.length && open(this.rows[this.cursor ?? this.worst]);
    this.canvas.addEventListener("pointermove", (event) => this.#pointAt(event.offsetX));
    this.canvas.addEventListener("click", (event) => (this.#pointAt(event.offsetX), openCursor()));
    this.canvas.addEventListener("keydown", (event) => {
      if (event.key === "Enter") openCursor();
      else this.#step(event);
    });
    new ResizeObserver(() => this.#draw()).observe(this.canvas);
  }

  show(rows) {
    this.rows = rows;
    // -1 where nothing was measured.
    this.errors = this.bands.map(({ index }) =>
      Float64Array.from(rows, (row) => (row[index] ? numberOf(row[index]) : -1)),
    );
    this.worst = this.#worstIn(0, rows.length);
    this.#moveTo(null);
  }

  #legend() {
    const decades = HEAT_COLOURS.map((_, index) => LEAST_DECADE + index);
    return legendOf(
      ...decades.map((decade) => [heatKey(10 ** decade), decade ? `1e${decade}` : "1"]),
      [heatKey(Infinity), "NaN, Inf or another shape"],
      ["blank: not measured"],
    );
  }

  #worstIn(start, end) {
    let [worst, largest] = [start, -1];
    for (let row = start; row < end; row++) {
      for (const band of this.errors) if (band[row] > largest) [worst, largest] = [row, band[row]];
    }
    return worst;
  }

  // Where there are more tensors than pixels, a cell stands for its worst tensor.
  #cells() {
    const count = Math.min(this.rows.length, Math.floor(this.canvas.clientWidth / 2));
    return { count, start: (cell) => Math.floor((cell * this.rows.length) / count) };
  }

  #pointAt(x) {
    const { count, start } = this.#cells();
    if (!count) return;
    const cell = clamp(Math.floor((x / this.canvas.clientWidth) * count), 0, count - 1);
    this.#moveTo(this.#worstIn(start(cell), start(cell + 1)));
  }

  #step(event) {
    const count = this.rows.length;
    const stride = Math.ceil(count / 20);
    const step = {
      ArrowLeft: -1, ArrowRight: 1, PageUp: -stride, PageDown: stride, Home: -count, End: count,
    }[event.key];
    if (!step) return;
    event.preventDefault();
    this.#moveTo(clamp((this.cursor ?? this.worst) + step, 0, count - 1));
  }

  #moveTo(cursor) {
    this.cursor = cursor;
    const row = this.rows[cursor ?? this.worst];
    const errors = row && this.bands.filter(({ index }) => row[index]);
    const figures = errors?.map(({ index, title }) => `${row[index]} (${title})`).join("; ");
    this.readout.value = row ? `${cursor === null ? "Worst: " : ""}${row[0]}: ${figures}` : "";
    this.#draw();
  }

  #draw() {
    const { canvas } = this;
    const width = (canvas.width = Math.round(canvas.clientWidth * devicePixelRatio));
    const height = (canvas.height = Math.round(canvas.clientHeight * devicePixelRatio));
    const [pen, band] = [canvas.getContext("2d"), height / this.bands.length];
    const { count, start } = this.#cells();
    for (let cell = 0; cell < count; cell++) {
      const [left, right] = [cell, cell + 1].map((edge) => Math.round((edge * width) / count));
      this.errors.forEach((errors, index) => {
        const error = Math.max(...errors.subarray(start(cell), start(cell + 1)));
        if (error < 0) return;
        pen.fillStyle = heatColour(error);
        pen.fillRect(left, index * band + 1, right - left, band - 2);
      });
    }
    if (this.cursor === null) return;
    const x = ((this.cursor + 0.5) * width) / this.rows.length;
    for (const [colour, half] of [["white", 2], ["black", 1]]) {
      pen.fillStyle = colour;
      pen.fillRect(x - half * devicePixelRatio, 0, 2 * half * devicePixelRatio, height);
    }
  }
}
