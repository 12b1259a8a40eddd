// The Mandates page: the scope and the spend of each mandate.
import { createActionHandler } from "../actions.js";
import { getJson, postJson } from "../api.js";
import {
  renderBadge,
  renderBudget,
  renderCard,
  renderChips,
  renderEmptyState,
  renderPageHeader,
  renderPropertyList,
  renderTitledCard,
} from "../components.js";
import { h } from "../dom.js";
import { formatExactUsd, formatTimestamp } from "../format.js";
import { createLiveRegion } from "../live.js";
/** @import {Child, Mandate} from "../types.js" */

/**
 * Renders the Mandates page.
 * @returns {Child}
 */
export function renderMandatesPage() {
  return [
    renderPageHeader(
      "Mandates",
      "Signed authorizations that let one agent spend up to a cap, on given hosts, until they expire.",
    ),
    createLiveRegion(() => getJson("mandates"), renderMandateList),
  ];
}

/**
 * Renders a card for each mandate, starting with those that are in force.
 * @param {Mandate[]} mandates
 * @returns {HTMLElement}
 */
function renderMandateList(mandates) {
  if (mandates.length === 0) {
    return renderCard(
      renderEmptyState({
        icon: "mandates",
        title: "No mandates",
        hint: "A mandate lets an agent pay within its scope without asking you each time.",
        command: "sentinel mandate create --help",
      }),
    );
  }
  const sortedMandates = mandates.toSorted((first, second) => Number(second.in_force) - Number(first.in_force));
  return h("div.equal-columns", sortedMandates.map(renderMandateCard));
}

/**
 * Renders the status, spend and terms of `mandate`.
 * @param {Mandate} mandate
 * @returns {HTMLElement}
 */
function renderMandateCard(mandate) {
  const isRevocable = !["revoked", "expired"].includes(mandate.status);
  return renderTitledCard(
    { title: [mandate.agent, " ", renderBadge(mandate.status)], toolbar: isRevocable && renderRevokeButton(mandate) },
    renderBudget("Spent", mandate.spent_usd, mandate.cap_usd),
    renderPropertyList([
      ["Hosts", renderScope(mandate.domains)],
      ["Categories", renderScope(mandate.categories)],
      ["Payees", renderScope(mandate.payees)],
      ["Network", renderScope([mandate.network])],
      ["Per payment", `at most ${formatExactUsd(mandate.max_per_request_usd)}`],
      ["Valid", `${formatTimestamp(mandate.not_before)} to ${formatTimestamp(mandate.expiry)}`],
      ["Signer", h("code", mandate.signer)],
      ["Id", h("code", mandate.id)],
    ]),
  );
}

/**
 * Renders the button that revokes `mandate` after a confirmation.
 * @param {Mandate} mandate
 * @returns {HTMLElement}
 */
function renderRevokeButton({ id, agent }) {
  const revokeMandate = createActionHandler(async () => {
    await postJson(`mandates/${id}/revoke`);
    return `The mandate of ${agent} is revoked.`;
  });
  const button = h("button.small.danger", { "data-key": id }, "Revoke");
  button.addEventListener("click", (event) => {
    if (confirm(`Permanently revoke this mandate of ${agent}?`)) revokeMandate(event);
  });
  return button;
}

/**
 * Renders the entries of a scope list, or "any" if it contains the wildcard.
 * @param {string[]} scope
 * @returns {Child}
 */
function renderScope(scope) {
  return scope.includes("*") ? "any" : renderChips(scope);
}
