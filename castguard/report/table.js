// Search, filters, sorting and pages for a table whose rows are JSON. One page is in the DOM.

const MOST_CHOICES = 100;
const NUMERIC_STYLES = ["number", "heat"];
const collator = new Intl.Collator("en", { numeric: true });

class Browser {
  constructor(root, { styles, limits, pageRows, rows }) {
    Object.assign(this, { styles, pageRows, rows, page: 0, order: null, filters: [] });
    const scroll = root.querySelector(".scroll");
    this.name = scroll.getAttribute("aria-label");
    this.body = root.querySelector("tbody");
    this.headers = [...root.querySelectorAll("th")];
    const titles = this.headers.map((header) => header.textContent);

    const bands = styles.flatMap((style, index) =>
      style === "heat" ? [{ index, title: titles[index] }] : [],
    );
    if (bands.length) {
      this.heatMap = new HeatMap(bands, (row) => this.#open(row));
      scroll.before(this.heatMap.root);
    }
    const controls = this.#controls(titles);
    if (rows.length > pageRows) scroll.before(controls);
    this.headers.forEach((header, index) => this.#makeSortable(header, index));
    if (styles.includes("bars")) {
      this.bars = new Bars(limits);
      this.headers[styles.indexOf("bars")].append(this.bars.ticks());
      scroll.after(this.bars.legend());
    }
    this.#select();
  }

  #controls(titles) {
    this.search = element("input", {
      type: "search", placeholder: "Search", "aria-label": `Search ${this.name}`,
    });
    this.styles.forEach((style, index) => {
      const values = new Set(style === "label" ? this.rows.map((row) => textOf(row[index])) : []);
      if (values.size < 2 || values.size > MOST_CHOICES) return;
      const choices = [...values].filter(Boolean).sort(collator.compare);
      const options = choices.map((value) => element("option", { value }, value));
      const all = element("option", { value: "" }, `${titles[index]}: all`);
      const menu = element("select", { "aria-label": titles[index] }, all, ...options);
      this.filters.push({ index, menu });
    });
    this.count = element("output");
    this.turners = [["Previous", -1], ["Next", 1]].map(([label, step]) => {
      const button = element("button", { type: "button" }, label);
      button.addEventListener("click", () => this.#turnTo(this.page + step));
      return button;
    });
    const inputs = [this.search, ...this.filters.map(({ menu }) => menu)];
    for (const input of inputs) input.addEventListener("input", () => this.#select());
    const pager = element("div", { class: "pager" }, this.count, ...this.turners);
    return element("div", { class: "controls" }, ...inputs, pager);
  }

  #makeSortable(header, index) {
    if (this.styles[index] === "bars") return;
    const button = element("button", { type: "button" }, header.textContent);
    header.replaceChildren(button);
    // Numbers start with the largest. A third click restores the first order.
    const first = NUMERIC_STYLES.includes(this.styles[index]) ? -1 : 1;
    button.addEventListener("click", () => {
      const last = this.order?.index === index ? this.order.sign : 0;
      this.order = last === -first ? null : { index, sign: last ? -first : first };
      for (const other of this.headers) other.removeAttribute("aria-sort");
      if (this.order) header.ariaSort = this.order.sign > 0 ? "ascending" : "descending";
      this.#select();
    });
  }

  #select() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const chosen = this.filters.filter(({ menu }) => menu.value);
    const matches = this.rows.filter(
      (row, number) =>
        chosen.every(({ index, menu }) => textOf(row[index]) === menu.value) &&
        words.every((word) => this.#searchTexts()[number].includes(word)),
    );
    this.heatMap?.show(matches);
    this.selected = this.order ? this.#sorted(matches) : matches;
    this.#turnTo(0);
  }

  #searchTexts() {
    const wordsOf = (row) => row.filter((_, index) => this.styles[index] !== "bars").map(textOf);
    return (this.texts ??= this.rows.map((row) => wordsOf(row).join("\n").toLowerCase()));
  }

  #sorted(rows) {
    const { index, sign } = this.order;
    const isNumeric = NUMERIC_STYLES.includes(this.styles[index]);
    const keyed = rows.map((row) => [(isNumeric ? numberOf : textOf)(row[index]), row]);
    const isBlank = (key) => key === "" || Number.isNaN(key);
    const compare = isNumeric ? (a, b) => (a > b) - (a < b) : collator.compare;
    keyed.sort(([a], [b]) => isBlank(a) - isBlank(b) || sign * compare(a, b));
    return keyed.map(([, row]) => row);
  }

  #open(row) {
    const place = this.selected.indexOf(row);
    this.#turnTo(Math.floor(place / this.pageRows));
    this.body.rows[place % this.pageRows].ariaCurrent = "true";
  }

  #turnTo(page) {
    const total = this.selected.length;
    const lastPage = Math.max(Math.ceil(total / this.pageRows) - 1, 0);
    this.page = clamp(page, 0, lastPage);
    const start = this.page * this.pageRows;
    const shown = this.selected.slice(start, start + this.pageRows);
    this.body.replaceChildren(
      ...shown.map((row) => element("tr", {}, ...row.map((cell, index) => this.#cell(cell, index)))),
    );
    const [from, to, of] = [start + 1, start + shown.length, total].map((n) => n.toLocaleString("en"));
    this.count.value = total ? `${from}–${to} of ${of}` : "Nothing matches";
    // A disabled button would drop the keyboard's focus.
    this.turners[0].ariaDisabled = String(this.page === 0);
    this.turners[1].ariaDisabled = String(this.page === lastPage);
  }

  #cell(cell, index) {
    const style = this.styles[index];
    const [text, tone, link] = typeof cell === "string" ? [cell] : cell;
    let content = [text];
    if (style === "bars") content = this.bars.strips(text);
    else if (style === "heat" && text) content.push(heatKey(numberOf(text)));
    else if (link) content = [element("a", { href: link, class: tone }, text)];
    else if (style === "name" && !tone) content = breakingAtSlashes(text);
    else if (tone) content = [element("span", { class: tone }, text)];
    return element("td", { class: style }, ...content);
  }
}

for (const data of document.querySelectorAll(".table > script")) {
  new Browser(data.parentElement, JSON.parse(data.textContent));
}
