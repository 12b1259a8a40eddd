// The Scores page: each host's RouteScore, the fallback routes, and the service catalog.
import { getJson } from "../api.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderPageHeader,
  renderProgressBar,
  renderTable,
  renderTabs,
  renderTitledCard,
} from "../components.js";
import { h } from "../dom.js";
import { formatCount, formatExactUsd, formatLabel, getStatusTone } from "../format.js";
import { renderForm, renderInputField } from "../forms.js";
import { createLiveRegion } from "../live.js";
import { buildPageUrl } from "../urls.js";
/** @import {Assessment, Child, FallbackRoute, HostScore, Route, Service, ServiceList, Tone} from "../types.js" */

export const SCORE_REFRESH_INTERVAL_MS = 10_000;
const VIEWS = ["hosts", "routes", "catalog"];
const PAGE_SIZE = 50;
const MAX_SCORE = 100;

/**
 * Renders the Scores page. In the query, `view` selects the tab and `q` is the search text.
 * @param {Route} route
 * @returns {Child}
 */
export function renderScoresPage({ query: { view: currentView = "hosts", q: searchText } }) {
  const tabs = VIEWS.map((view) => ({
    label: formatLabel(view),
    href: buildPageUrl(["scores"], { view }),
    isCurrent: view === currentView,
  }));
  return [
    renderPageHeader(
      "Scores and routes",
      "A RouteScore says how well a host has delivered what it was paid for, from 0 to 100.",
      renderTabs("View", tabs),
    ),
    renderView(currentView, searchText),
  ];
}

/**
 * Renders the content of the tab `view`. An unknown view shows the hosts.
 * @param {string} view
 * @param {string} [searchText]
 * @returns {HTMLElement}
 */
function renderView(view, searchText) {
  if (view === "routes") return createLiveRegion(() => getJson("routes"), renderRoutes, SCORE_REFRESH_INTERVAL_MS);

  const searchForm = renderForm(
    (values) => {
      location.hash = buildPageUrl(["scores"], { view, ...values });
    },
    renderInputField("Search", "q", { type: "search", value: searchText }),
    h("button", "Find"),
  );
  const params = { q: searchText, limit: PAGE_SIZE };
  const results =
    view === "catalog"
      ? createLiveRegion(() => getJson("services", params), renderCatalog, Infinity)
      : createLiveRegion(
          () => getJson("scores", params),
          (scores) => renderHosts(scores, searchText),
          SCORE_REFRESH_INTERVAL_MS,
        );
  return renderCard(searchForm, results);
}

/**
 * Renders the hosts by descending score, and then by name.
 * @param {HostScore[]} hostScores
 * @param {string} [searchText]
 * @returns {Child}
 */
function renderHosts(hostScores, searchText) {
  if (hostScores.length === 0) {
    return renderEmptyState({
      icon: "scores",
      title: searchText ? "No host matches" : "No host has a record yet",
      hint: "A host gets one with its first paid call.",
    });
  }
  const sortedScores = hostScores.toSorted(
    (first, second) =>
      selectAssessment(second).score - selectAssessment(first).score || first.domain.localeCompare(second.domain),
  );
  return [
    renderScoreTable(sortedScores.map((hostScore) => renderScoreRow(hostScore.domain, hostScore))),
    hostScores.length === PAGE_SIZE && h("p.muted", `The ${PAGE_SIZE} most recent hosts. Search for others.`),
  ];
}

/**
 * Renders a card for each route, with the scores of its endpoints.
 * @param {FallbackRoute[]} routes
 * @returns {Child}
 */
function renderRoutes(routes) {
  if (routes.length === 0) {
    return renderCard(
      renderEmptyState({
        icon: "scores",
        title: "No routes",
        hint: "List services that have the same API in the policy, and a request for one falls back to the others.",
        command: "[[routes]]",
      }),
    );
  }
  return routes.map(({ name, timeout, safe_to_replay, endpoints }) => {
    const summary = `Timeout ${timeout} per endpoint${safe_to_replay ? " · safe to replay" : ""}`;
    const rows = endpoints.map(({ url, score }) => renderScoreRow(url, score));
    return renderTitledCard({ title: name, toolbar: h("span.muted", summary) }, renderScoreTable(rows));
  });
}

/**
 * Renders the results of a catalog search.
 * @param {ServiceList} list
 * @returns {Child}
 */
function renderCatalog({ matching: matchCount, services }) {
  if (matchCount === 0) {
    return renderEmptyState({
      icon: "scores",
      title: "No service matches",
      hint: "Add your own to the catalog:",
      command: "sentinel routescore import FILE",
    });
  }
  return [
    renderServiceTable(services),
    matchCount > services.length &&
      h("p.muted", `The best ${services.length} of ${formatCount(matchCount, "service")}.`),
  ];
}

/**
 * Renders `services` as a table. Their URLs are untrusted, so they are shown as text and not linked.
 * @param {Service[]} services
 * @returns {HTMLElement}
 */
export function renderServiceTable(services) {
  const rows = services.map((service) => [
    [h("strong", service.name), h("p.muted", service.url), h("p", service.description)],
    formatLabel(service.category),
    renderBadge(service.source),
    service.price_usd ? formatExactUsd(service.price_usd) : h("span.muted", "not listed"),
  ]);
  return renderTable(["Service", "Category", "Source", { numeric: "Price" }], rows);
}

/**
 * Renders a table of the rows from `renderScoreRow`.
 * @param {Child[][]} rows
 * @returns {HTMLElement}
 */
function renderScoreTable(rows) {
  return renderTable(["Host", "Score", "Tier", "Next payment", { numeric: "Paid calls" }], rows);
}

/**
 * Renders the table cells of `hostScore`, with `label` as the link to the host's page.
 * @param {string} label
 * @param {HostScore} hostScore
 * @returns {Child[]}
 */
function renderScoreRow(label, hostScore) {
  const assessment = selectAssessment(hostScore);
  const testnetNote = assessment === hostScore.testnet && h("span.muted", " testnet");
  return [
    h("a.row-link", { href: buildPageUrl(["scores", hostScore.domain]) }, h("strong", label), testnetNote),
    renderScoreMeter(assessment.score, hostScore),
    renderTierBadge(assessment.tier),
    [renderBadge(assessment.decision), h("span.muted", ` at ${formatExactUsd(hostScore.amount_usd)}`)],
    assessment.paid_calls.toLocaleString("en-US"),
  ];
}

/**
 * Returns the mainnet assessment, unless the host has been paid only on a testnet.
 * @param {HostScore} hostScore
 * @returns {Assessment}
 */
function selectAssessment({ mainnet, testnet }) {
  return testnet && mainnet.paid_calls === 0 ? testnet : mainnet;
}

/**
 * Renders a host's tier. The tier `unknown` is neutral, unlike the payment state of the same name.
 * @param {string} tier
 * @returns {HTMLElement}
 */
export function renderTierBadge(tier) {
  return renderBadge(tier, tier === "unknown" ? "neutral" : getStatusTone(tier));
}

/**
 * Renders `score` with a bar whose tone reflects `thresholds`.
 * @param {number} score
 * @param {HostScore} thresholds
 * @returns {HTMLElement}
 */
export function renderScoreMeter(score, thresholds) {
  const bar = renderProgressBar(score / MAX_SCORE, getScoreTone(score, thresholds));
  return h("div.meter", h("strong.numeric", score), bar);
}

/**
 * Returns the tone of the range of `thresholds` that contains `score`.
 * @param {number} score
 * @param {HostScore} thresholds
 * @returns {Tone}
 */
function getScoreTone(score, thresholds) {
  if (score < thresholds.block_below) return "error";
  if (score < thresholds.approval_below) return "warning";
  if (score < thresholds.auto_allow_min) return "info";
  return "success";
}
