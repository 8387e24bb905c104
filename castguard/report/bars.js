// Histograms of magnitudes on a logarithmic axis, against the limits of a number format.

const STRIP_HEIGHT = 20;

class Bars {
  constructor([name, smallest, smallestNormal, largest]) {
    Object.assign(this, { name, limits: [...new Set([smallest, smallestNormal, largest])] });
    // An integer's largest value lies just under a power of two, and still fits.
    this.edges = [Math.log2(smallest), Math.log2(smallestNormal), Math.ceil(Math.log2(largest))];
    const margin = Math.ceil((this.edges[2] - this.edges[0]) / 5);
    [this.low, this.high] = [this.edges[0] - margin, this.edges[2] + margin];
  }

  ticks() {
    const place = (limit) => (100 * (Math.log2(limit) - this.low)) / (this.high - this.low);
    const isCrowded = (limit, index) => index === 1 && place(limit) - place(this.limits[0]) < 12;
    const labels = this.limits
      .filter((limit, index) => !isCrowded(limit, index))
      .map((limit) => {
        const text = limit >= 1 && limit < 1e5 ? String(limit) : limit.toExponential(0);
        return element("span", { style: `left: ${place(limit)}%` }, text);
      });
    return element("div", { class: "ticks", "aria-hidden": true }, ...labels);
  }

  legend() {
    const key = (kind) => element("i", { class: `key ${kind}` });
    const subnormal = this.edges[0] < this.edges[1] ? [[key("subnormal"), "subnormal"]] : [];
    return legendOf(
      [key("outside"), `too small or too large for ${this.name}`],
      ...subnormal,
      ["One bar for each power of two; its height is the logarithm of the count."],
    );
  }

  // `encoded` is what bars_of in view.py wrote.
  strips(encoded) {
    return encoded.split(" ").filter(Boolean).map((histogram) => this.#strip(histogram));
  }

  #strip(histogram) {
    const [first, digits] = histogram.split(":");
    const heights = [...digits].map((digit) => parseInt(digit, 36));
    const tallest = Math.max(...heights);
    const bars = heights.map((height, index) => {
      // What lies off the axis is drawn at its end.
      const x = clamp(Number(first) + index, this.low, this.high - 1);
      const tall = height && 3 + ((STRIP_HEIGHT - 4) * height) / tallest;
      return `M${x} ${STRIP_HEIGHT}v${-tall}h.9v${tall}z`;
    });
    const ends = [this.low, ...this.edges, this.high];
    const zones = ["outside", "subnormal", "inside", "outside"].map((kind, index) =>
      svgElement("rect", {
        class: kind, x: ends[index], width: ends[index + 1] - ends[index], height: STRIP_HEIGHT,
      }),
    );
    const extent = `magnitudes from 2^${first} to 2^${Number(first) + digits.length}`;
    return svgElement(
      "svg",
      {
        class: "strip", role: "img", preserveAspectRatio: "none",
        viewBox: `${this.low} 0 ${this.high - this.low} ${STRIP_HEIGHT}`,
      },
      svgElement("title", {}, digits ? extent : "no finite value but zero"),
      ...zones,
      svgElement("path", { class: "values", d: bars.join("") }),
    );
  }
}
