// The reusable components from which pages are built.
import { h } from "./dom.js";
import { formatLabel, formatRoundedUsd, getStatusTone } from "./format.js";
import { renderIcon } from "./icons.js";
/** @import {IconName} from "./icons.js" */
/** @import {Child, Tone} from "./types.js" */

/** The fraction of a budget at which its bar changes to the warning tone. */
const BUDGET_WARNING_FRACTION = 0.8;

/**
 * Renders the logo and the product name.
 * @returns {HTMLElement}
 */
export function renderBrand() {
  return h("div.brand", h("img", { src: "icon.svg", alt: "" }), "Sentinel");
}

/**
 * Renders a page's title and subtitle, with `toolbarItems` beside them.
 * @param {string} title
 * @param {Child} subtitle
 * @param {...Child} toolbarItems
 * @returns {HTMLElement}
 */
export function renderPageHeader(title, subtitle, ...toolbarItems) {
  return h("header.page-header", h("div", h("h1", title), h("p", subtitle)), h("div.toolbar", toolbarItems));
}

/**
 * Renders a card without a header.
 * @param {...Child} content
 * @returns {HTMLElement}
 */
export function renderCard(...content) {
  return h("section.card", content);
}

/**
 * Renders a card whose header holds `title` and `toolbar`. The header is omitted if `title` is empty.
 * @param {{title: Child, toolbar?: Child}} header
 * @param {...Child} content
 * @returns {HTMLElement}
 */
export function renderTitledCard({ title, toolbar }, ...content) {
  return renderCard(title && h("header", h("h2", title), h("div.toolbar", toolbar)), content);
}

/**
 * Renders `status` as a colored label.
 * @param {string} status
 * @param {Tone} [tone] Defaults to the tone of `status`.
 * @returns {HTMLElement}
 */
export function renderBadge(status, tone = getStatusTone(status)) {
  return h(`span.badge.${tone}`, formatLabel(status));
}

/**
 * Renders the icon of `tone` in a colored circle.
 * @param {Tone} tone
 * @returns {HTMLElement}
 */
export function renderStatusIcon(tone) {
  return h(`span.status-icon.${tone}`, renderIcon(tone));
}

/**
 * Renders the placeholder for a view that has no data. `command` is an example that would produce some.
 * @param {{icon: IconName, title: string, hint: Child, command?: string}} options
 * @returns {HTMLElement}
 */
export function renderEmptyState({ icon, title, hint, command }) {
  return h(
    "div.empty-state",
    h("span.status-icon", renderIcon(icon)),
    h("strong", title),
    h("p", hint),
    command && h("code", command),
  );
}

/**
 * Renders a horizontal bar. It is hidden from screen readers, so the caller must also show the value as text.
 * @param {number} fraction The filled part, which is capped at 1.
 * @param {Tone} tone
 * @returns {HTMLElement}
 */
export function renderProgressBar(fraction, tone) {
  const fill = fraction > 0 && h("i", { "--fraction": Math.min(fraction, 1) });
  return h(`div.progress-bar.${tone}`, { "aria-hidden": "true" }, fill);
}

/**
 * Renders the amount spent from a budget, with a bar if there is a limit.
 * @param {Child} label
 * @param {string} spentUsd
 * @param {string} [limitUsd]
 * @returns {HTMLElement}
 */
export function renderBudget(label, spentUsd, limitUsd) {
  const limitText = limitUsd ? ` of ${formatRoundedUsd(limitUsd)}` : " · no limit of its own";
  const amounts = h("span.numeric", formatRoundedUsd(spentUsd), h("span.muted", limitText));
  const spentFraction = Number(spentUsd) / Number(limitUsd);
  return h(
    "div.labeled-bar",
    h("div.space-between", h("span.truncate", label), amounts),
    limitUsd && renderProgressBar(spentFraction, getBudgetTone(spentFraction)),
  );
}

/**
 * Returns the tone for a budget of which `spentFraction` is spent.
 * @param {number} spentFraction
 * @returns {Tone}
 */
function getBudgetTone(spentFraction) {
  if (spentFraction >= 1) return "error";
  if (spentFraction >= BUDGET_WARNING_FRACTION) return "warning";
  return "info";
}

/**
 * Renders a table. At phone width each row becomes a block, and each cell is labeled from its `data-column`.
 * @param {(string | {numeric: string})[]} columns The headings. One given as `{numeric}` has right-aligned cells.
 * @param {Child[][]} rows
 * @returns {HTMLElement}
 */
export function renderTable(columns, rows) {
  const headings = columns.map((column) => (typeof column === "string" ? column : column.numeric));
  const cellClasses = columns.map((column) => (typeof column === "string" ? "" : ".numeric-cell"));

  const headerCells = headings.map((heading, index) => h(`th${cellClasses[index]}`, { scope: "col" }, heading));
  const bodyRows = rows.map((row) => {
    const cells = row.map((cell, index) =>
      h(`td${cellClasses[index]}`, { "data-column": headings[index] }, h("div", cell)),
    );
    return h("tr", cells);
  });
  return h("table", h("thead", h("tr", headerCells)), h("tbody", bodyRows));
}

/**
 * Renders labeled values as a description list.
 * @param {Child[][]} properties Pairs of a label and a value. A pair with a falsy value other than 0 is omitted.
 * @returns {HTMLElement}
 */
export function renderPropertyList(properties) {
  const items = properties
    .filter(([, value]) => value || value === 0)
    .map(([label, value]) => [h("dt", label), h("dd", value)]);
  return h("dl.property-list", items);
}

/**
 * Renders `values` as a wrapping row of code chips.
 * @param {string[]} values
 * @returns {HTMLElement}
 */
export function renderChips(values) {
  const chips = values.map((value) => h("code", value));
  return h("span.chips", chips);
}

/**
 * Renders a row of links that switch between the views of a page.
 * @param {string} accessibleName
 * @param {{label: string, href: string, isCurrent: boolean}[]} tabs
 * @returns {HTMLElement}
 */
export function renderTabs(accessibleName, tabs) {
  const links = tabs.map(({ label, href, isCurrent }) => h("a", { href, "aria-current": isCurrent && "true" }, label));
  return h("nav.tabs", { "aria-label": accessibleName }, links);
}

/**
 * Renders the links to the first page and to the next page of a list, or nothing if neither URL is given.
 * @param {{newestUrl: string | false, olderUrl: string | false}} urls
 * @returns {Child}
 */
export function renderPagination({ newestUrl, olderUrl }) {
  if (!newestUrl && !olderUrl) return null;
  return h(
    "footer.pagination",
    newestUrl && h("a.button", { href: newestUrl }, "Newest"),
    olderUrl && h("a.button", { href: olderUrl }, "Older"),
  );
}

/**
 * Renders `text`, with each span between backticks as inline code.
 * @param {string} text
 * @returns {Child}
 */
export function renderInlineCode(text) {
  return text.split("`").map((span, index) => (index % 2 === 1 ? h("code", span) : span));
}
