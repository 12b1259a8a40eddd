// The Overview page: today's spend against each budget, and the spend history.
import { getJson } from "../api.js";
import { renderRanking, renderSpendChart } from "../chart.js";
import { renderBudget, renderEmptyState, renderPageHeader, renderTabs, renderTitledCard } from "../components.js";
import { h } from "../dom.js";
import { formatCount, formatExactUsd, formatRoundedUsd } from "../format.js";
import { createLiveRegion } from "../live.js";
import { buildPageUrl } from "../urls.js";
import { renderDecisionFeed } from "./activity.js";
/** @import {Child, Route, SpendHistory, Status} from "../types.js" */

const PERIODS_IN_DAYS = ["7", "30", "90"];
const GROUPING_LABELS = { agent: "By agent", host: "By host", model: "Models" };
const LATEST_DECISION_COUNT = 6;
const STATUS_CACHE_TTL_MS = 1000;
const HISTORY_CACHE_TTL_MS = 10_000;

/**
 * Renders the Overview page. The query selects the period (`days`) and the chart's grouping (`by`).
 * @param {Route} route
 * @returns {Child}
 */
export function renderOverviewPage({ query: { days = "30", by: grouping = "agent" } }) {
  /** @type {() => Promise<Status>} */
  const fetchStatus = createCachedLoader(() => getJson("status"), STATUS_CACHE_TTL_MS);
  /** @type {() => Promise<SpendHistory>} */
  const fetchHistory = createCachedLoader(() => getJson("history", { days }), HISTORY_CACHE_TTL_MS);
  const isModelView = grouping === "model";
  const fetchChartData = async () => {
    const [{ spend, model_spend }, history] = await Promise.all([fetchStatus(), fetchHistory()]);
    return { history, dailyLimitUsd: isModelView ? model_spend.all.max_daily_usd : spend.max_daily_usd };
  };

  const summaryTiles = createLiveRegion(
    () => Promise.all([fetchStatus(), fetchHistory()]),
    ([status, history]) => renderSummaryTiles(status, history),
  );
  const chartCard = renderTitledCard(
    { title: isModelView ? "Model spend by day" : "Payments by day", toolbar: renderGroupingTabs(days, grouping) },
    createLiveRegion(fetchChartData, ({ history, dailyLimitUsd }) =>
      isModelView ? renderModelChart(history, dailyLimitUsd) : renderPaymentChart(history, grouping, dailyLimitUsd),
    ),
  );
  const budgetsCard = renderTitledCard(
    { title: "Today's budgets" },
    h("div.scroll-area", createLiveRegion(fetchStatus, renderBudgets)),
  );
  const decisionsCard = renderTitledCard(
    { title: "Latest decisions", toolbar: h("a", { href: buildPageUrl(["activity"]) }, "See all") },
    renderDecisionFeed({ limit: LATEST_DECISION_COUNT }, { isPaginated: false }),
  );
  const rankingCard = renderTitledCard(
    { title: isModelView ? "Top models" : "Top hosts", toolbar: h("span.muted", `${days} days`) },
    createLiveRegion(fetchHistory, (history) => renderTopSpend(history, isModelView)),
  );

  return [
    renderPageHeader(
      "Overview",
      "What your agents spend. Budgets renew at 00:00 UTC.",
      renderPeriodTabs(days, grouping),
    ),
    summaryTiles,
    h("div.wide-narrow-columns", chartCard, budgetsCard),
    h("div.wide-narrow-columns", decisionsCard, rankingCard),
  ];
}

/**
 * Calls `loadData` now, and returns a loader that reuses each result for `ttlMs`, so that regions share one request.
 * @template T
 * @param {() => Promise<T>} loadData
 * @param {number} ttlMs
 * @returns {() => Promise<T>}
 */
function createCachedLoader(loadData, ttlMs) {
  let cachedResult = loadData();
  let requestedAt = Date.now();
  return () => {
    if (Date.now() - requestedAt > ttlMs) {
      cachedResult = loadData();
      requestedAt = Date.now();
    }
    return cachedResult;
  };
}

/**
 * Renders the tabs that change the period and keep `grouping`.
 * @param {string} currentDays
 * @param {string} grouping
 * @returns {HTMLElement}
 */
function renderPeriodTabs(currentDays, grouping) {
  const tabs = PERIODS_IN_DAYS.map((days) => ({
    label: `${days} days`,
    href: buildPageUrl(["overview"], { days, by: grouping }),
    isCurrent: days === currentDays,
  }));
  return renderTabs("Period", tabs);
}

/**
 * Renders the tabs that change the grouping and keep `days`.
 * @param {string} days
 * @param {string} currentGrouping
 * @returns {HTMLElement}
 */
function renderGroupingTabs(days, currentGrouping) {
  const tabs = Object.entries(GROUPING_LABELS).map(([grouping, label]) => ({
    label,
    href: buildPageUrl(["overview"], { days, by: grouping }),
    isCurrent: grouping === currentGrouping,
  }));
  return renderTabs("Split", tabs);
}

/**
 * Renders the row of summary metrics.
 * @param {Status} status
 * @param {SpendHistory} history
 * @returns {HTMLElement}
 */
function renderSummaryTiles({ spend }, { days, total, undelivered }) {
  const hasPendingApprovals = spend.pending_approvals > 0;
  return h(
    "div.tiles",
    renderTile({
      pageName: "payments",
      label: "Paid today",
      value: formatRoundedUsd(spend.today_usd),
      note: `${formatExactUsd(spend.remaining_usd)} left today`,
    }),
    renderTile({
      pageName: "payments",
      label: `Paid in ${days.length} days`,
      value: formatRoundedUsd(total.usd),
      note: formatCount(total.payments, "payment"),
    }),
    renderTile({
      pageName: "approvals",
      label: "Waiting for you",
      value: spend.pending_approvals,
      note: hasPendingApprovals ? "Review and answer" : "Nothing to answer",
      isUrgent: hasPendingApprovals,
    }),
    renderTile({
      pageName: "undelivered",
      label: "Paid, not delivered",
      value: formatRoundedUsd(undelivered.usd) + (undelivered.at_least ? "+" : ""),
      note: `${formatCount(undelivered.payments, "call")} in ${days.length} days`,
    }),
  );
}

/**
 * Renders one summary metric as a link to the page `pageName`.
 * @param {{pageName: string, label: string, value: Child, note: string, isUrgent?: boolean}} tile
 * @returns {HTMLElement}
 */
function renderTile({ pageName, label, value, note, isUrgent }) {
  return h(
    isUrgent ? "a.card.tile.warning" : "a.card.tile",
    { href: buildPageUrl([pageName]), "data-key": label },
    h("span.muted", label),
    h("strong", value),
    h("span.note", note),
  );
}

/**
 * Renders today's usage of each payment budget and each model budget.
 * @param {Status} status
 * @returns {HTMLElement}
 */
function renderBudgets({ spend, model_spend: modelSpend }) {
  const agentBudgets = spend.agents.map(({ name, today_usd, max_daily_usd }) => {
    const link = h("a", { href: buildPageUrl(["payments"], { agent: name }) }, name);
    return renderBudget(link, today_usd, max_daily_usd);
  });
  const modelTotal = modelSpend.all;
  const hasModelBudgetOrCalls = modelTotal.max_daily_usd || modelTotal.payments > 0;
  return h(
    "div.stack",
    renderBudget(h("strong", "All payments"), spend.today_usd, spend.max_daily_usd),
    agentBudgets,
    renderBudget("Trial of unknown hosts", spend.trial_usd, spend.trial_max_daily_usd),
    hasModelBudgetOrCalls && renderBudget(h("strong", "Model calls"), modelTotal.today_usd, modelTotal.max_daily_usd),
    modelSpend.agents.map((agent) => renderBudget(`Models of ${agent.name}`, agent.today_usd, agent.max_daily_usd)),
  );
}

/**
 * Renders the chart of daily payments, by host if `grouping` is "host" and otherwise by agent.
 * @param {SpendHistory} history
 * @param {string} grouping
 * @param {string} [dailyLimitUsd]
 * @returns {Child}
 */
function renderPaymentChart(history, grouping, dailyLimitUsd) {
  if (history.total.payments === 0) {
    return renderEmptyState({
      icon: "overview",
      title: "No payments in this period",
      hint: "Start an agent under a budget, and its spend shows here.",
      command: "sentinel run --budget 1 -- COMMAND",
    });
  }
  const series = grouping === "host" ? history.hosts : history.agents;
  return renderSpendChart(history.days, history, series, dailyLimitUsd);
}

/**
 * Renders the chart of daily model spend, with the count of calls that have no price.
 * @param {SpendHistory} history
 * @param {string} [dailyLimitUsd]
 * @returns {Child}
 */
function renderModelChart({ days, model_spend: modelSpend }, dailyLimitUsd) {
  if (modelSpend.total.payments === 0) {
    return renderEmptyState({
      icon: "overview",
      title: "No model calls in this period",
      hint: "Calls to a model's API through the proxy are priced and shown here.",
    });
  }
  const unpricedCount = modelSpend.unpriced_calls;
  return [
    renderSpendChart(days, modelSpend, modelSpend.models, dailyLimitUsd),
    unpricedCount > 0 && h("p.muted", `Excluded: ${formatCount(unpricedCount, "call")} to models with no known price.`),
  ];
}

/**
 * Renders the models with the highest spend if `isModelView`, and otherwise the hosts.
 * @param {SpendHistory} history
 * @param {boolean} isModelView
 * @returns {HTMLElement}
 */
function renderTopSpend(history, isModelView) {
  const series = isModelView ? history.model_spend.models : history.hosts;
  if (series.length === 0) {
    return renderEmptyState({ icon: "scores", title: "None yet", hint: "The highest spend is ranked here." });
  }
  if (isModelView) return renderRanking(series, "call");
  return renderRanking(series, "payment", (host) => buildPageUrl(["scores", host]));
}
