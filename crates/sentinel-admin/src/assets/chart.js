// The stacked bar chart of daily spend, and the ranking of series by spend.
import { renderProgressBar } from "./components.js";
import { h, setChildren } from "./dom.js";
import { formatCount, formatRoundedUsd, formatUtcDate } from "./format.js";
/** @import {Child, SpendSeries, SpendSummary} from "./types.js" */

/** @typedef {{name: string, dailyUsd: number[]}} Layer One color of the stacked bars. */
/** @typedef {{days: string[], dailyTotals: number[], layers: Layer[]}} ChartData */
/** @typedef {{tickInterval: number, maximum: number}} Axis The vertical scale, in USD. */

/** The number of series that get their own color. The stylesheet defines one more color, for the remainder. */
const MAX_COLORED_SERIES = 5;
const MAX_RANKED_SERIES = 7;
const MAX_AXIS_INTERVALS = 5;
const MIN_TICK_INTERVAL_USD = 1e-6;
/** An amount at or below this value is floating-point error, and is not drawn. */
const EPSILON_USD = 5e-7;
/** The budget line is drawn only if the budget is at most this multiple of the highest daily total. */
const MAX_BUDGET_TO_PEAK_RATIO = 1.5;
const NO_SELECTION = -1;

/**
 * Renders daily spend as stacked bars. The pointer or the arrow keys select a day and show its amounts.
 * @param {string[]} days The UTC dates on the horizontal axis.
 * @param {SpendSummary} summary
 * @param {SpendSeries[]} series Sorted by descending spend.
 * @param {string} [dailyLimitUsd] Today's budget, which is drawn as a line if spend is near it.
 * @returns {HTMLElement}
 */
export function renderSpendChart(days, summary, series, dailyLimitUsd) {
  const dailyTotals = summary.daily_usd.map(Number);
  const layers = buildLayers(series, dailyTotals);
  const peakUsd = Math.max(...dailyTotals);
  const isLimitVisible = Number(dailyLimitUsd) <= MAX_BUDGET_TO_PEAK_RATIO * peakUsd;
  const budgetLineUsd = isLimitVisible ? Number(dailyLimitUsd) : 0;
  const axis = computeAxis(Math.max(peakUsd, budgetLineUsd));

  const columns = days.map((_, dayIndex) => renderColumn(layers, dayIndex, axis));
  const budgetLine =
    budgetLineUsd > 0 &&
    h("div.gridline.limit", { "--fraction": budgetLineUsd / axis.maximum }, h("span", "daily budget"));
  const tooltip = h("div.tooltip", { "aria-live": "polite" });
  const description = `Spend for each of ${days.length} days, ${formatRoundedUsd(summary.total.usd)} in total. Use the arrow keys to select a day.`;
  const plot = h(
    "div.plot",
    { tabindex: 0, name: "plot", role: "group", "aria-label": description },
    renderGridlines(axis),
    columns,
    budgetLine,
    tooltip,
  );
  enableDaySelection({ plot, columns, tooltip }, { days, dailyTotals, layers });

  const legendItems = layers.map(({ name }, layerIndex) => renderLegendItem(name, layerIndex));
  return h("div.chart", plot, renderDateAxis(days), h("div.legend", legendItems));
}

/**
 * Renders the series with the highest spend, each with a bar relative to the first.
 * @param {SpendSeries[]} series Sorted by descending spend.
 * @param {string} countNoun What each series counts, such as "payment".
 * @param {(name: string) => string} [buildUrl] Returns the link for a series. Without it, names are plain text.
 * @returns {HTMLElement}
 */
export function renderRanking(series, countNoun, buildUrl) {
  const rows = series.slice(0, MAX_RANKED_SERIES).map(({ name, usd, payments }) => {
    const label = buildUrl ? h("a.truncate", { href: buildUrl(name) }, name) : h("span.truncate", name);
    const totals = h("span.numeric", h("span.muted", `${formatCount(payments, countNoun)} · `), formatRoundedUsd(usd));
    const bar = renderProgressBar(Number(usd) / Number(series[0].usd), "info");
    return h("div.labeled-bar", h("div.space-between", label, totals), bar);
  });
  return h("div.stack", rows);
}

/**
 * Returns a layer for each of the largest series, and an "others" layer for any remainder of `dailyTotals`.
 * @param {SpendSeries[]} series
 * @param {number[]} dailyTotals
 * @returns {Layer[]}
 */
function buildLayers(series, dailyTotals) {
  const layers = series
    .slice(0, MAX_COLORED_SERIES)
    .map(({ name, daily_usd }) => ({ name, dailyUsd: daily_usd.map(Number) }));
  const remainders = dailyTotals.map((total, dayIndex) =>
    layers.reduce((remainder, layer) => remainder - layer.dailyUsd[dayIndex], total),
  );
  if (remainders.some((remainder) => remainder > EPSILON_USD)) {
    layers.push({ name: "others", dailyUsd: remainders });
  }
  return layers;
}

/**
 * Returns an axis that covers `highestUsd`, with a tick interval of 1, 2 or 5 times a power of ten.
 * @param {number} highestUsd
 * @returns {Axis}
 */
function computeAxis(highestUsd) {
  const minInterval = highestUsd / MAX_AXIS_INTERVALS;
  const magnitude = 10 ** Math.floor(Math.log10(Math.max(minInterval, MIN_TICK_INTERVAL_USD)));
  const multiplier = [1, 2, 5].find((candidate) => candidate * magnitude >= minInterval) ?? 10;
  const tickInterval = magnitude * multiplier;
  const intervalCount = Math.ceil(Math.max(highestUsd, tickInterval) / tickInterval);
  return { tickInterval, maximum: tickInterval * intervalCount };
}

/**
 * Adds the listeners that highlight the selected day's column and fill the tooltip.
 * @param {{plot: HTMLElement, columns: HTMLElement[], tooltip: HTMLElement}} elements
 * @param {ChartData} data
 * @returns {void}
 */
function enableDaySelection({ plot, columns, tooltip }, data) {
  const lastIndex = columns.length - 1;
  let selectedIndex = NO_SELECTION;

  /** @param {number} dayIndex */
  const selectDay = (dayIndex) => {
    selectedIndex = dayIndex;
    for (const [index, column] of columns.entries()) {
      column.classList.toggle("selected", index === dayIndex);
    }
    // The tooltip moves to the opposite side, so that it does not cover the selected column.
    tooltip.classList.toggle("align-left", dayIndex > columns.length / 2);
    setChildren(tooltip, dayIndex !== NO_SELECTION && renderTooltipContent(data, dayIndex));
  };

  for (const [index, column] of columns.entries()) {
    column.addEventListener("pointerenter", () => selectDay(index));
  }
  plot.addEventListener("keydown", (event) => {
    const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (offset) selectDay(Math.max(0, Math.min(lastIndex, selectedIndex + offset)));
  });
  plot.addEventListener("focus", () => {
    if (selectedIndex === NO_SELECTION) selectDay(lastIndex);
  });
  plot.addEventListener("blur", () => selectDay(NO_SELECTION));
  plot.addEventListener("pointerleave", () => selectDay(NO_SELECTION));
}

/**
 * Renders the stacked bar of one day.
 * @param {Layer[]} layers
 * @param {number} dayIndex
 * @param {Axis} axis
 * @returns {HTMLElement}
 */
function renderColumn(layers, dayIndex, axis) {
  const segments = layers.map(({ dailyUsd }, layerIndex) => {
    const amount = dailyUsd[dayIndex];
    return amount > EPSILON_USD && h(`i.series-${layerIndex}`, { "--fraction": amount / axis.maximum });
  });
  return h("div.column", segments);
}

/**
 * Renders the total of one day, and the amount of each layer that has spend on that day.
 * @param {ChartData} data
 * @param {number} dayIndex
 * @returns {Child}
 */
function renderTooltipContent({ days, dailyTotals, layers }, dayIndex) {
  const header = h(
    "div.space-between",
    h("strong", formatUtcDate(days[dayIndex])),
    h("strong", formatRoundedUsd(dailyTotals[dayIndex])),
  );
  const rows = layers.map(({ name, dailyUsd }, layerIndex) => {
    const amount = dailyUsd[dayIndex];
    return (
      amount > EPSILON_USD &&
      h("div.space-between", renderLegendItem(name, layerIndex), h("span.numeric", formatRoundedUsd(amount)))
    );
  });
  return [header, rows];
}

/**
 * Renders a labeled horizontal line at each tick of `axis`, including zero.
 * @param {Axis} axis
 * @returns {HTMLElement[]}
 */
function renderGridlines({ tickInterval, maximum }) {
  const tickCount = Math.round(maximum / tickInterval) + 1;
  return Array.from({ length: tickCount }, (_, tickIndex) => {
    const amount = tickIndex * tickInterval;
    const label = formatRoundedUsd(amount).replace(/\.00$/, "");
    return h("div.gridline", { "--fraction": amount / maximum }, h("span", label));
  });
}

/**
 * Renders the first, middle and last of `days`.
 * @param {string[]} days
 * @returns {HTMLElement}
 */
function renderDateAxis(days) {
  const lastIndex = days.length - 1;
  const labels = [0, Math.floor(lastIndex / 2), lastIndex].map((index) => h("span", formatUtcDate(days[index])));
  return h("div.date-axis", labels);
}

/**
 * Renders a layer's color swatch and name.
 * @param {string} name
 * @param {number} layerIndex
 * @returns {HTMLElement}
 */
function renderLegendItem(name, layerIndex) {
  return h("span.legend-item.truncate", h(`i.series-${layerIndex}`), name);
}
