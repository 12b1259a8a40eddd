// The Activity page: a live feed of payment decisions and their reasons.
import { getJson } from "../api.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderPageHeader,
  renderPagination,
  renderStatusIcon,
  renderTabs,
} from "../components.js";
import { h } from "../dom.js";
import { formatAllowReason, formatExactUsd, formatTimestamp, getStatusTone } from "../format.js";
import { createLiveRegion } from "../live.js";
import { buildPageUrl } from "../urls.js";
/** @import {Child, Decision, DecisionList, Payment, QueryParams, Refusal, Route, Tone} from "../types.js" */

/** The page's tabs. `only` is the value of the API's filter parameter. */
const FILTER_TABS = [
  { label: "All", only: "" },
  { label: "Paid", only: "payments" },
  { label: "Refused", only: "refusals" },
];

/**
 * Renders the Activity page. The route's query is passed to the API as its filter and cursor.
 * @param {Route} route
 * @returns {Child}
 */
export function renderActivityPage({ query }) {
  const tabs = FILTER_TABS.map(({ label, only }) => ({
    label,
    href: buildPageUrl(["activity"], { only }),
    isCurrent: only === (query.only ?? ""),
  }));
  return [
    renderPageHeader(
      "Activity",
      "Every decision on a payment as it is made, with its reason.",
      renderTabs("Kind", tabs),
    ),
    renderCard(renderDecisionFeed(query, { isPaginated: true })),
  ];
}

/**
 * Renders a live list of decisions, newest first.
 * @param {QueryParams} params The query of `GET /api/decisions`.
 * @param {{isPaginated: boolean}} options
 * @returns {HTMLElement}
 */
export function renderDecisionFeed(params, { isPaginated }) {
  /** @type {() => Promise<DecisionList>} */
  const fetchDecisions = () => getJson("decisions", params);
  return createLiveRegion(fetchDecisions, ({ decisions, next }) => {
    if (decisions.length === 0) {
      return renderEmptyState({
        icon: "activity",
        title: params.only === "refusals" ? "Nothing has been refused" : "No decisions yet",
        hint: "Each payment that an agent tries shows here within seconds. To see a busy dashboard:",
        command: "sentinel ui --demo",
      });
    }
    const items = collapseRepeatedRefusals(decisions).map(({ payment, refusal, repeatCount }) =>
      payment ? renderPaymentItem(payment) : refusal && renderRefusalItem(refusal, repeatCount),
    );
    return [h("ol.feed", items), isPaginated && renderFeedPagination(params, next)];
  });
}

/**
 * Merges consecutive refusals that differ only in their timestamp, as an agent in a retry loop produces.
 * @param {Decision[]} decisions
 * @returns {(Decision & {repeatCount: number})[]}
 */
function collapseRepeatedRefusals(decisions) {
  const groups = [];
  let previousKey = "";
  for (const decision of decisions) {
    const refusalKey = decision.refusal ? JSON.stringify({ ...decision.refusal, at: null }) : "";
    if (refusalKey && refusalKey === previousKey) {
      groups[groups.length - 1].repeatCount++;
    } else {
      groups.push({ ...decision, repeatCount: 1 });
    }
    previousKey = refusalKey;
  }
  return groups;
}

/**
 * Renders the feed's pagination links, which keep the current filter.
 * @param {QueryParams} params The query of the current page.
 * @param {QueryParams | null} nextCursor
 * @returns {Child}
 */
function renderFeedPagination({ only, before_payment, before_refusal }, nextCursor) {
  const isFirstPage = !before_payment && !before_refusal;
  return renderPagination({
    newestUrl: !isFirstPage && buildPageUrl(["activity"], { only }),
    olderUrl: nextCursor !== null && buildPageUrl(["activity"], { only, ...nextCursor }),
  });
}

/**
 * Renders an allowed payment, with a badge if it was later released or not delivered.
 * @param {Payment} payment
 * @returns {HTMLElement}
 */
function renderPaymentItem(payment) {
  const { waived: overriddenRefusal } = payment;
  let badge = null;
  if (payment.state === "released") {
    badge = renderBadge("released");
  } else if (payment.delivery === "undelivered") {
    badge = renderBadge("undelivered");
  }
  return renderFeedItem(payment, {
    tone: overriddenRefusal ? "warning" : "success",
    href: buildPageUrl(["payments", String(payment.id)]),
    reason: [`Paid. ${formatAllowReason(payment)} `, badge],
  });
}

/**
 * Renders a refusal that occurred `repeatCount` times in a row.
 * @param {Refusal} refusal
 * @param {number} repeatCount
 * @returns {HTMLElement}
 */
function renderRefusalItem(refusal, repeatCount) {
  const needsApproval = refusal.decision === "approval_required";
  const repeatBadge = repeatCount > 1 && renderBadge(`${repeatCount} times`);
  return renderFeedItem(refusal, {
    tone: getStatusTone(refusal.decision),
    href: buildPageUrl(needsApproval ? ["approvals"] : ["scores", refusal.host]),
    reason: [needsApproval ? "Approval requested. " : "Blocked. ", refusal.message, " ", repeatBadge],
  });
}

/**
 * Renders one row of the feed as a link to `href`.
 * @param {Payment | Refusal} decision
 * @param {{tone: Tone, href: string, reason: Child}} options
 * @returns {HTMLElement}
 */
function renderFeedItem({ at: timestamp, agent, host, path, amount_usd }, { tone, href, reason }) {
  const link = h(
    "a",
    { href },
    renderStatusIcon(tone),
    h("span.truncate", h("strong", host), h("span.muted", path)),
    h("span.numeric", amount_usd ? formatExactUsd(amount_usd) : "unpriced"),
    h("span.reason", reason),
    h("span.timestamp", `${agent} · ${formatTimestamp(timestamp)}`),
  );
  return h("li", { "data-key": timestamp }, link);
}
