// The page of one payment: why it was allowed, what was signed, and whether it was delivered and settled.
import { getJson } from "../api.js";
import {
  renderBadge,
  renderChips,
  renderInlineCode,
  renderPageHeader,
  renderPropertyList,
  renderStatusIcon,
  renderTitledCard,
} from "../components.js";
import { h } from "../dom.js";
import { formatAllowReason, formatCount, formatExactUsd, formatTimestamp, getStatusTone } from "../format.js";
import { createLiveRegion } from "../live.js";
import { buildPageUrl } from "../urls.js";
import { renderServiceTable } from "./scores.js";
/** @import {Child, HostDetails, Payment, PaymentDetails, Tone} from "../types.js" */

/** @typedef {{tone: Tone, title: string, detail: Child, timestamp?: string | null}} TimelineEvent */

const HTTPS_PORT = 443;

/**
 * The description of each value of a payment's `state`.
 * @type {Record<string, {title: string, detail: string}>}
 */
const STATE_DESCRIPTIONS = {
  reserved: { title: "Amount reserved", detail: "It counts as spent, and its outcome has not been recorded." },
  settled: { title: "Payment settled", detail: "The seller's receipt or the chain confirms it." },
  unknown: {
    title: "Settlement unknown",
    detail: "It counts as spent until the chain shows that it expired unspent; `sentinel reconcile` checks.",
  },
  released: { title: "Amount released", detail: "It no longer counts against any budget." },
};

/**
 * The title for each value of a payment's `delivery` that is final.
 * @type {Record<string, string>}
 */
const DELIVERY_TITLES = { delivered: "Delivered", undelivered: "Not delivered" };

/**
 * The title for each value of a payment's `proof`, which says how it was reconciled.
 * @type {Record<string, string>}
 */
const RESOLUTION_TITLES = {
  used: "The chain shows it used",
  expired: "The chain shows it expired unspent",
  owner: "The owner released it",
};

/**
 * Renders the page of the payment `paymentId`.
 * @param {string} paymentId
 * @returns {Child}
 */
export function renderPaymentPage(paymentId) {
  const fetchPageData = async () => {
    /** @type {PaymentDetails} */
    const details = await getJson(`payments/${encodeURIComponent(paymentId)}`);
    /** @type {HostDetails} */
    const { services } = await getJson(`scores/${encodeURIComponent(details.payment.host)}`);
    return { details, services };
  };
  return createLiveRegion(fetchPageData, ({ details, services }) => [
    renderPaymentHeader(paymentId, details.payment),
    h(
      "div.equal-columns",
      renderTitledCard({ title: "What happened" }, h("ol.timeline", listEvents(details).map(renderEvent))),
      renderTitledCard({ title: "What was signed" }, renderSignedTerms(details.payment)),
    ),
    services.length > 0 && renderTitledCard({ title: "Catalog entries for this host" }, renderServiceTable(services)),
  ]);
}

/**
 * Renders the page header, with a breadcrumb and the payment's status badges.
 * @param {string} paymentId
 * @param {Payment} payment
 * @returns {HTMLElement}
 */
function renderPaymentHeader(paymentId, payment) {
  const title = `${formatExactUsd(payment.amount_usd)} to ${payment.host}`;
  const breadcrumb = [
    h("a", { href: buildPageUrl(["payments"]) }, "Payments"),
    ` / ${paymentId} · ${payment.agent} · ${formatTimestamp(payment.at)}`,
  ];
  return renderPageHeader(title, breadcrumb, renderBadge(payment.state), renderBadge(payment.delivery));
}

/**
 * Returns the events of a payment in order, from its approval request to its current state.
 * @param {PaymentDetails} details `repeats.presentations` counts the requests that carried the payment.
 * @returns {TimelineEvent[]}
 */
function listEvents({ payment, approval, repeats: retryStatus }) {
  const { waived: overriddenRefusal } = payment;
  /** @type {TimelineEvent[]} */
  const events = [];
  if (approval) {
    events.push({
      tone: "warning",
      title: "Approval requested",
      detail: approval.message,
      timestamp: approval.asked_at,
    });
  }
  events.push({
    tone: overriddenRefusal ? "warning" : "success",
    title: "Allowed",
    detail: `${formatAllowReason(payment)} It was counted before it was sent.`,
    timestamp: payment.at,
  });

  if (retryStatus.presentations > 1) {
    const detail = `${formatCount(retryStatus.presentations, "request")} carried this one authorization, which counts once.`;
    events.push({ tone: "info", title: "Sent again", detail });
  }
  events.push(describeDelivery(payment, retryStatus));

  if (payment.signed_usd) {
    const detail = `${formatExactUsd(payment.amount_usd)} was charged of the ${formatExactUsd(payment.signed_usd)} that was signed.`;
    events.push({ tone: "info", title: "Charged by usage", detail });
  }
  if (payment.proof) {
    events.push({
      tone: "info",
      title: RESOLUTION_TITLES[payment.proof],
      detail: payment.evidence,
      timestamp: payment.proved_at,
    });
  }
  const { title, detail } = STATE_DESCRIPTIONS[payment.state];
  events.push({ tone: getStatusTone(payment.state), title, detail: renderInlineCode(detail) });
  return events;
}

/**
 * Returns the event that reports whether `payment` was sent and how the seller responded.
 * @param {Payment} payment
 * @param {PaymentDetails["repeats"]} retryStatus `presentations` counts the requests that carried the payment.
 * @returns {TimelineEvent}
 */
function describeDelivery({ delivery, status, latency_ms: latencyMs }, retryStatus) {
  if (retryStatus.presentations === 0) {
    return { tone: "neutral", title: "Never sent", detail: "No bytes were sent to the seller." };
  }

  const latencyText = latencyMs === null ? "" : ` in ${latencyMs} ms`;
  let detail = status ? `The seller answered ${status}${latencyText}.` : "The seller has not answered.";
  if (delivery === "undelivered" && retryStatus.held_until) {
    detail += ` Until ${formatTimestamp(retryStatus.held_until)}, a retry is not paid for a second time without your approval.`;
  }
  return { tone: getStatusTone(delivery), title: DELIVERY_TITLES[delivery] ?? "Waiting for the response", detail };
}

/**
 * Renders one item of the timeline.
 * @param {TimelineEvent} event
 * @returns {HTMLElement}
 */
function renderEvent({ tone, title, detail, timestamp }) {
  const header = h(
    "div.space-between",
    h("strong", title),
    timestamp && h("span.timestamp", formatTimestamp(timestamp)),
  );
  return h("li", renderStatusIcon(tone), h("div", header, h("p.muted", detail)));
}

/**
 * Renders the request and the signed authorization of `payment`.
 * @param {Payment} payment
 * @returns {HTMLElement}
 */
function renderSignedTerms(payment) {
  const { host, port, path, mandates, runs } = payment;
  const hostLink = h("a", { href: buildPageUrl(["scores", host]) }, host);
  const identifiers = [
    ["Token", payment.asset],
    ["Payee", payment.pay_to],
    ["Payer", payment.payer],
    ["Nonce", payment.nonce],
    ["Transaction", payment.transaction],
    ["Approval", payment.approval_id],
  ];
  return renderPropertyList([
    ["Request", [`${payment.http_method} `, hostLink, port !== HTTPS_PORT && `:${port}`, path]],
    ["Amount", `${formatExactUsd(payment.signed_usd ?? payment.amount_usd)} (${payment.amount_atomic} units)`],
    ["Scheme", `${payment.scheme}, by ${payment.method}`],
    ["Network", payment.network + (payment.testnet ? " (testnet)" : "")],
    ["Valid until", formatDeadline(payment.valid_before)],
    ...identifiers.map(([label, value]) => [label, value && h("code", value)]),
    ["Mandates", mandates.length > 0 && renderChips(mandates)],
    ["Runs", runs.length > 0 && renderChips(runs)],
  ]);
}

/**
 * Formats an authorization's expiry. A value beyond the range of `Date` means that it never expires.
 * @param {number} unixSeconds
 * @returns {string}
 */
function formatDeadline(unixSeconds) {
  const unixMs = new Date(unixSeconds * 1000).getTime();
  return Number.isNaN(unixMs) ? "no deadline" : formatTimestamp(unixMs);
}
