// The page of one host: the breakdown of its RouteScore, its latest payments, and its catalog entries.
import { getJson } from "../api.js";
import { renderPageHeader, renderPropertyList, renderTitledCard } from "../components.js";
import { h } from "../dom.js";
import { formatCount, getStatusTone } from "../format.js";
import { createLiveRegion } from "../live.js";
import { buildPageUrl } from "../urls.js";
import { renderPaymentTable } from "./payments.js";
import { renderScoreMeter, renderServiceTable, renderTierBadge, SCORE_REFRESH_INTERVAL_MS } from "./scores.js";
/** @import {Assessment, Child, HostDetails, HostScore, PaymentList} from "../types.js" */

const LATEST_PAYMENT_COUNT = 5;
/** A smaller term would be displayed as 0.0, so it is omitted. */
const MIN_VISIBLE_TERM = 0.05;

/** The adjustments to the initial score (`prior`). `field` names a field of `Assessment`. */
const SCORE_TERMS = /** @type {const} */ ([
  { field: "delivered", label: "Paid calls", sign: "+" },
  { field: "failed", label: "Failures", sign: "−" },
  { field: "slow", label: "Slow responses", sign: "−" },
  { field: "wrong_type", label: "Wrong content type", sign: "−" },
  { field: "overpriced", label: "Above the listed price", sign: "−" },
  { field: "minor", label: "Errors in free requests", sign: "−" },
]);

/**
 * Renders the page of `host`.
 * @param {string} host
 * @returns {Child}
 */
export function renderHostPage(host) {
  /** @type {() => Promise<[HostDetails, PaymentList]>} */
  const fetchPageData = () =>
    Promise.all([
      getJson(`scores/${encodeURIComponent(host)}`),
      getJson("payments", { host, limit: LATEST_PAYMENT_COUNT }),
    ]);
  return createLiveRegion(fetchPageData, renderHostDetails, SCORE_REFRESH_INTERVAL_MS);
}

/**
 * Renders the host's assessments, followed by its payments and services if it has any.
 * @param {[HostDetails, PaymentList]} pageData
 * @returns {Child}
 */
function renderHostDetails([{ score: hostScore, services }, { payments }]) {
  const { mainnet, testnet } = hostScore;
  return [
    renderHostHeader(hostScore),
    h(
      "div.equal-columns",
      renderAssessmentCard("On mainnet", mainnet, hostScore),
      testnet && renderAssessmentCard("On testnets", testnet, hostScore),
    ),
    payments.length > 0 && renderTitledCard({ title: "Latest payments" }, renderPaymentTable(payments)),
    services.length > 0 && renderTitledCard({ title: "In the catalog" }, renderServiceTable(services)),
  ];
}

/**
 * Renders the page header, which states the policy's score thresholds.
 * @param {HostScore} hostScore
 * @returns {HTMLElement}
 */
function renderHostHeader({ domain, block_below, approval_below, auto_allow_min }) {
  const subtitle = [
    h("a", { href: buildPageUrl(["scores"]) }, "Scores"),
    ` / Blocked under ${block_below}, approval required under ${approval_below}, and known from ${auto_allow_min} if catalogued.`,
  ];
  const paymentsLink = h("a.button", { href: buildPageUrl(["payments"], { host: domain }) }, "Its payments");
  return renderPageHeader(domain, subtitle, paymentsLink);
}

/**
 * Renders the score of `assessment`, its decision, and the terms from which it is computed.
 * @param {string} title
 * @param {Assessment} assessment
 * @param {HostScore} thresholds
 * @returns {HTMLElement}
 */
function renderAssessmentCard(title, assessment, thresholds) {
  const visibleTerms = SCORE_TERMS.filter(({ field }) => assessment[field] >= MIN_VISIBLE_TERM);
  const confidencePercent = Math.round(assessment.confidence * 100);
  return renderTitledCard(
    { title, toolbar: renderTierBadge(assessment.tier) },
    renderScoreMeter(assessment.score, thresholds),
    h(`p.notice.${getStatusTone(assessment.decision)}`, assessment.message),
    renderPropertyList([
      ["Starts at", assessment.prior.toFixed(1)],
      ...visibleTerms.map(({ field, label, sign }) => [label, `${sign}${assessment[field].toFixed(1)}`]),
      ["Based on", `${formatCount(assessment.paid_calls, "paid call")}, for ${confidencePercent}% of the score`],
    ]),
  );
}
