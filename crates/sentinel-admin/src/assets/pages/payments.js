// The Payments page, with its filters and CSV export, and the page of payments that were not delivered.
import { createActionHandler } from "../actions.js";
import { downloadFile, getJson } from "../api.js";
import {
  renderBadge,
  renderCard,
  renderEmptyState,
  renderPageHeader,
  renderPagination,
  renderTable,
} from "../components.js";
import { h } from "../dom.js";
import { formatExactUsd, formatLabel, formatTimestamp } from "../format.js";
import { renderForm, renderInputField, renderSelectField } from "../forms.js";
import { createLiveRegion, POLL_INTERVAL_MS } from "../live.js";
import { buildPageUrl } from "../urls.js";
/** @import {Child, Payment, PaymentList, QueryParams, Route} from "../types.js" */

const PAGE_SIZE = 50;
const PAYMENT_STATES = ["settled", "unknown", "reserved", "released"];

/**
 * Renders the Payments page. In the query, `before` is the cursor and every other parameter is a filter.
 * @param {Route} route
 * @returns {Child}
 */
export function renderPaymentsPage({ query: { before, ...filter } }) {
  const isFiltered = Object.keys(filter).length > 0;
  const emptyState = isFiltered
    ? renderEmptyState({
        icon: "payments",
        title: "No payment matches",
        hint: h("a", { href: buildPageUrl(["payments"]) }, "Clear the filters"),
      })
    : renderEmptyState({
        icon: "payments",
        title: "No payments yet",
        hint: "Each payment is recorded here before it is sent.",
        command: "sentinel run --budget 1 -- COMMAND",
      });
  // A filtered search may scan the whole history, so it is not polled.
  const refreshIntervalMs = isFiltered ? Infinity : POLL_INTERVAL_MS;
  const results = createLiveRegion(
    () => searchPayments(filter, before),
    (list) => renderPaymentList(list, { pageName: "payments", filter, before, emptyState }),
    refreshIntervalMs,
  );
  return [
    renderPageHeader(
      "Payments",
      "Every payment that was signed and allowed. Each counts against budgets unless it is released.",
      renderExportButton(filter),
    ),
    renderCard(renderFilterForm(filter)),
    renderCard(results),
  ];
}

/**
 * Renders the page of payments whose response was not delivered.
 * @param {Route} route
 * @returns {Child}
 */
export function renderUndeliveredPage({ query: { before } }) {
  const emptyState = renderEmptyState({
    icon: "success",
    title: "Nothing is missing",
    hint: "A call that is paid for and then fails or is interrupted would show here.",
  });
  const results = createLiveRegion(
    () => getJson("undelivered", { before }),
    (list) => renderPaymentList(list, { pageName: "undelivered", filter: {}, before, emptyState }),
  );
  return [
    renderPageHeader(
      "Paid, not delivered",
      "These count as spent, though no complete response reached the agent.",
      renderExportButton({ undelivered: true }),
    ),
    renderCard(results),
  ];
}

/**
 * Renders `payments` as a table in which each row links to the payment's page.
 * @param {Payment[]} payments
 * @returns {HTMLElement}
 */
export function renderPaymentTable(payments) {
  const columns = ["To", "Agent", "Time", "State", "Delivery", { numeric: "Amount" }];
  return h("div.payment-table", renderTable(columns, payments.map(renderPaymentRow)));
}

/**
 * Fetches one page of the payments that match `filter`. The server scans a bounded range per request, so this
 * repeats the request until the page is full or the history ends.
 * @param {QueryParams} filter
 * @param {string} [before] The cursor at which to start.
 * @returns {Promise<PaymentList>}
 */
async function searchPayments(filter, before) {
  /** @type {PaymentList} */
  const result = await getJson("payments", { ...filter, before, limit: PAGE_SIZE });
  while (result.next && result.payments.length < PAGE_SIZE) {
    const limit = PAGE_SIZE - result.payments.length;
    /** @type {PaymentList} */
    const batch = await getJson("payments", { ...filter, before: result.next, limit });
    result.payments.push(...batch.payments);
    result.next = batch.next;
  }
  return result;
}

/**
 * Renders the form that navigates to the Payments page with new filters.
 * @param {Record<string, string>} filter The current filters.
 * @returns {HTMLElement}
 */
function renderFilterForm(filter) {
  const stateOptions = PAYMENT_STATES.map((state) => ({ value: state, text: formatLabel(state) }));
  return renderForm(
    (values) => {
      location.hash = buildPageUrl(["payments"], values);
    },
    renderInputField("Agent", "agent", { value: filter.agent }),
    renderInputField("Host", "host", { value: filter.host, placeholder: "example.com" }),
    renderSelectField("State", "state", [{ value: "", text: "Any" }, ...stateOptions], filter.state),
    renderInputField("From (UTC)", "since", { type: "date", value: filter.since }),
    renderInputField("To (UTC)", "until", { type: "date", value: filter.until }),
    h("button", "Filter"),
  );
}

/**
 * Renders the button that downloads the payments that match `filter` as CSV.
 * @param {QueryParams} filter
 * @returns {HTMLElement}
 */
function renderExportButton(filter) {
  const exportPayments = createActionHandler(async () => {
    await downloadFile("payments.csv", filter);
    return "Exported payments.csv.";
  });
  return h("button", { click: exportPayments }, "Export CSV");
}

/**
 * Renders one page of payments with links that keep `filter`, or `emptyState` if the first page is empty.
 * @param {PaymentList} list
 * @param {{pageName: string, filter: QueryParams, before?: string, emptyState: HTMLElement}} options
 * @returns {Child}
 */
function renderPaymentList({ payments, next }, { pageName, filter, before, emptyState }) {
  const isFirstPage = !before;
  if (isFirstPage && payments.length === 0) return emptyState;
  return [
    renderPaymentTable(payments),
    renderPagination({
      newestUrl: !isFirstPage && buildPageUrl([pageName], filter),
      olderUrl: next !== null && buildPageUrl([pageName], { ...filter, before: next }),
    }),
  ];
}

/**
 * Renders the table cells of `payment`.
 * @param {Payment} payment
 * @returns {Child[]}
 */
function renderPaymentRow({ id, host, path, agent, at: timestamp, state, delivery, status, amount_usd, testnet }) {
  return [
    h("a.row-link", { href: buildPageUrl(["payments", String(id)]) }, h("strong", host), h("span.muted", path)),
    agent,
    h("span.numeric.muted", formatTimestamp(timestamp)),
    renderBadge(state),
    [renderBadge(delivery), delivery === "undelivered" && h("span.muted", ` ${status ?? "no answer"}`)],
    [testnet && h("span.muted", "testnet "), formatExactUsd(amount_usd)],
  ];
}
