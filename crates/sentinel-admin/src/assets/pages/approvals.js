// The Approvals page: pending approval requests, and the decisions that are still in effect.
import { createActionHandler } from "../actions.js";
import { getJson, postJson } from "../api.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderPageHeader,
  renderPropertyList,
  renderTable,
  renderTitledCard,
} from "../components.js";
import { h } from "../dom.js";
import { formatCount, formatExactUsd, formatTimestamp } from "../format.js";
import { createLiveRegion } from "../live.js";
import { buildPageUrl } from "../urls.js";
/** @import {Approval, Child} from "../types.js" */

/**
 * The allowance that the user has typed for each approval ID. It is stored outside the DOM to survive a re-render.
 * @typedef {Map<string, string>} AllowanceDrafts
 */

const MAX_LIST_LENGTH = 100;
/** The suggested allowance covers this many payments of the requested amount. */
const SUGGESTED_PAYMENT_COUNT = 10;
const MIN_SUGGESTED_ALLOWANCE_USD = 0.01;

/**
 * Renders the Approvals page.
 * @returns {Child}
 */
export function renderApprovalsPage() {
  /** @type {AllowanceDrafts} */
  const allowanceDrafts = new Map();
  /** @type {() => Promise<Approval[]>} */
  const fetchApprovals = () => getJson("approvals");
  return [
    renderPageHeader(
      "Approvals",
      "Payments that require your approval. An approval never overrides a block or a budget.",
    ),
    createLiveRegion(fetchApprovals, (approvals) => {
      const pendingApprovals = approvals.filter((approval) => approval.state === "pending");
      const decidedApprovals = approvals.filter((approval) => approval.state !== "pending").reverse();
      return [renderPendingApprovals(pendingApprovals, allowanceDrafts), renderDecidedApprovals(decidedApprovals)];
    }),
  ];
}

/**
 * Renders a card for each pending request.
 * @param {Approval[]} approvals Oldest first, so that a new request never moves a button under the pointer.
 * @param {AllowanceDrafts} allowanceDrafts
 * @returns {Child}
 */
function renderPendingApprovals(approvals, allowanceDrafts) {
  if (approvals.length === 0) {
    return renderCard(
      renderEmptyState({
        icon: "approvals",
        title: "Nothing is waiting",
        hint: "When a payment requires approval, its request shows here and in this tab's title.",
      }),
    );
  }
  const omittedCount = approvals.length - MAX_LIST_LENGTH;
  return [
    approvals.slice(0, MAX_LIST_LENGTH).map((approval) => renderApprovalRequest(approval, allowanceDrafts)),
    omittedCount > 0 && h("p.muted", `And ${formatCount(omittedCount, "later request")}.`),
  ];
}

/**
 * Renders the details of a pending request and the buttons that decide it.
 * @param {Approval} approval
 * @param {AllowanceDrafts} allowanceDrafts
 * @returns {HTMLElement}
 */
function renderApprovalRequest(approval, allowanceDrafts) {
  const { id, agent, host } = approval;
  const title = h("h2", `${agent} wants to pay `, h("a", { href: buildPageUrl(["scores", host]) }, host));
  const validity = ` · requested ${formatTimestamp(approval.asked_at)} · expires ${formatTimestamp(approval.expires_at)}`;
  return h(
    "article.card.approval-request",
    { "data-key": id },
    h("header", title, h("strong.price", formatExactUsd(approval.amount_usd))),
    h("p.notice.warning", approval.message),
    renderPropertyList([
      ["For", h("code", approval.path)],
      ["Payee", h("code", approval.pay_to)],
      ["Token", [h("code", approval.asset), ` on ${approval.network}`]],
      ["Request", [h("code", id), validity]],
    ]),
    renderApprovalActions(approval, allowanceDrafts),
  );
}

/**
 * Renders the controls that approve once, grant an allowance, trust the host, or deny.
 * @param {Approval} approval
 * @param {AllowanceDrafts} allowanceDrafts
 * @returns {HTMLElement}
 */
function renderApprovalActions(approval, allowanceDrafts) {
  const paymentDescription = `one payment of ${formatExactUsd(approval.amount_usd)} to ${approval.host}`;
  const approveOnce = createActionHandler(() => approveRequest(approval, {}, paymentDescription));
  const approveAndTrust = createActionHandler(() =>
    approveRequest(approval, { trust: true }, `${paymentDescription}, and trusted the host and its subdomains`),
  );
  const trustHint = `Also adds ${approval.host} and its subdomains to trusted_domains in the policy`;
  return h(
    "footer.approval-actions",
    h("button.primary", { click: approveOnce }, "Approve once"),
    renderAllowanceForm(approval, allowanceDrafts),
    h("button", { title: trustHint, click: approveAndTrust }, "Approve and trust host"),
    h("button.danger", { click: createActionHandler(() => denyRequest(approval)) }, "Deny"),
  );
}

/**
 * Renders the amount input and the button that grant a 24-hour allowance.
 * @param {Approval} approval
 * @param {AllowanceDrafts} allowanceDrafts
 * @returns {HTMLElement}
 */
function renderAllowanceForm(approval, allowanceDrafts) {
  const suggestedUsd = Math.max(Number(approval.amount_usd) * SUGGESTED_PAYMENT_COUNT, MIN_SUGGESTED_ALLOWANCE_USD);
  const getAllowance = () => allowanceDrafts.get(approval.id) ?? suggestedUsd.toFixed(2);

  const input = /** @type {HTMLInputElement} */ (
    h("input", { name: "limit", value: getAllowance(), inputmode: "decimal", "aria-label": "Allowance in USD" })
  );
  input.addEventListener("input", () => allowanceDrafts.set(approval.id, input.value.trim()));

  const grantAllowance = createActionHandler(() => {
    const allowanceUsd = getAllowance();
    const description = `up to $${allowanceUsd} to ${approval.host} for 24 hours`;
    return approveRequest(approval, { up_to: allowanceUsd, for: "24h" }, description);
  });
  return h("form.form", h("button", { click: grantAllowance }, "Allow for 24h, up to $"), input);
}

/**
 * Renders the table of decided requests, or nothing if there are none.
 * @param {Approval[]} approvals Newest first.
 * @returns {Child}
 */
function renderDecidedApprovals(approvals) {
  if (approvals.length === 0) return null;
  const columns = ["To", "Agent", "Answer", { numeric: "Amount" }, "Until", ""];
  const rows = approvals.slice(0, MAX_LIST_LENGTH).map(renderDecidedRow);
  const truncationNote = approvals.length > MAX_LIST_LENGTH && `The latest ${MAX_LIST_LENGTH}`;
  return renderTitledCard({ title: "Decisions in effect", toolbar: truncationNote }, renderTable(columns, rows));
}

/**
 * Renders the table cells of a decided request.
 * @param {Approval} approval
 * @returns {Child[]}
 */
function renderDecidedRow(approval) {
  const { allowance_usd: allowanceUsd, allowance_spent_usd: spentUsd } = approval;
  return [
    [h("strong", approval.host), !allowanceUsd && h("span.muted", approval.path)],
    approval.agent,
    renderBadge(approval.state),
    allowanceUsd && spentUsd
      ? `${formatExactUsd(spentUsd)} of ${formatExactUsd(allowanceUsd)}`
      : formatExactUsd(approval.amount_usd),
    formatTimestamp(approval.expires_at),
    renderReversalButton(approval),
  ];
}

/**
 * Renders the button that approves a denied request, or denies an approved one.
 * @param {Approval} approval
 * @returns {HTMLElement}
 */
function renderReversalButton(approval) {
  if (approval.state === "denied") {
    const handleApprove = createActionHandler(() => approveRequest(approval, {}, `one payment to ${approval.host}`));
    return h("button.small", { "data-key": approval.id, click: handleApprove }, "Approve instead");
  }
  const handleDeny = createActionHandler(() => denyRequest(approval));
  return h("button.small.danger", { "data-key": approval.id, click: handleDeny }, "Deny instead");
}

/**
 * Approves the request with the terms in `grant`.
 * @param {Approval} approval
 * @param {{up_to?: string, for?: string, trust?: boolean}} grant An empty object approves one payment.
 * @param {string} description What is approved, for the confirmation message.
 * @returns {Promise<string>} The confirmation message.
 */
async function approveRequest(approval, grant, description) {
  await postJson(`approvals/${approval.id}/approve`, grant);
  return `Approved ${description}. The agent can retry now.`;
}

/**
 * Denies the request.
 * @param {Approval} approval
 * @returns {Promise<string>} The confirmation message.
 */
async function denyRequest(approval) {
  await postJson(`approvals/${approval.id}/deny`);
  return `Denied ${formatExactUsd(approval.amount_usd)} to ${approval.host}.`;
}
