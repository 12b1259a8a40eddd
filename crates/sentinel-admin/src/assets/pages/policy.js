// The Policy page: the active policy, and a form that checks a payment, command, path or host against it.
import { getJson, postJson } from "../api.js";
import {
  renderChips,
  renderPageHeader,
  renderPropertyList,
  renderTable,
  renderTabs,
  renderTitledCard,
} from "../components.js";
import { h, setChildren } from "../dom.js";
import { capitalizeText, formatExactUsd, formatLabel, getStatusTone } from "../format.js";
import { renderForm, renderInputField, renderSelectField } from "../forms.js";
import { createLiveRegion } from "../live.js";
import { buildPageUrl } from "../urls.js";
/** @import {CheckResult, Child, PolicyReport, PolicyTable, PolicyValue, Route} from "../types.js" */

const REFRESH_INTERVAL_MS = 6000;

/** The title of the card for each TOML table of the policy. */
const TABLE_TITLES = {
  payments: "Payments",
  "payments.unknown": "Trial of unknown hosts",
  "payments.route_score": "Scores",
  models: "Model calls",
  network: "Network",
  commands: "Commands",
  filesystem: "Files",
};

/** The columns of the agent table, in the order in which the API lists an agent's keys. */
const AGENT_COLUMNS = [
  "Agent",
  { numeric: "Per day" },
  { numeric: "Per payment" },
  { numeric: "Models per day" },
  { numeric: "Requests per minute" },
  { numeric: "Payments per minute" },
];

/** Matches the policy keys whose values are USD amounts. */
const AMOUNT_KEY_PATTERN = /max_daily$|max_per_request|approval_above/;

/**
 * For each kind of check: the form's fields, and the conversion of their values to the body of `POST /api/check`.
 * @type {Record<string, {renderFields: () => Child, buildRequest: (values: Record<string, string>) => object}>}
 */
const CHECK_FORMS = {
  payment: {
    renderFields: () => [
      renderInputField("Host", "host", { required: true, placeholder: "example.com" }),
      renderInputField("Amount in USD", "amount", { required: true, placeholder: "0.05", inputmode: "decimal" }),
      renderInputField("Agent", "agent", { placeholder: "optional", list: "agents" }),
    ],
    buildRequest: ({ host, amount, agent }) => ({
      payment: { domain: host, amount_usd: amount, agent: agent || null },
    }),
  },
  command: {
    renderFields: () =>
      renderInputField("Shell command", "command", { required: true, placeholder: "git push --force origin main" }),
    buildRequest: ({ command }) => ({ command }),
  },
  path: {
    renderFields: () => [
      renderInputField("Path, from the project's root", "path", { required: true, placeholder: ".env" }),
      renderSelectField("To", "operation", [
        { value: "read", text: "Read" },
        { value: "write", text: "Write" },
      ]),
    ],
    buildRequest: ({ path, operation }) => ({ [operation]: path }),
  },
  host: {
    renderFields: () => renderInputField("Host to reach", "host", { required: true, placeholder: "example.com" }),
    buildRequest: ({ host }) => ({ host }),
  },
};

/**
 * Renders the Policy page. The query's `try` selects the kind of check.
 * @param {Route} route
 * @returns {Child}
 */
export function renderPolicyPage({ query }) {
  const checkKind = Object.hasOwn(CHECK_FORMS, query.try) ? query.try : "payment";
  return [
    renderPageHeader(
      "Policy",
      "The rules in force, without their secrets. An edit to the file applies as soon as it is saved.",
    ),
    renderCheckCard(checkKind),
    createLiveRegion(() => getJson("policy"), renderPolicy, REFRESH_INTERVAL_MS),
  ];
}

/**
 * Renders the form for `checkKind`, and the area that shows its result.
 * @param {string} checkKind A key of `CHECK_FORMS`.
 * @returns {HTMLElement}
 */
function renderCheckCard(checkKind) {
  const { renderFields, buildRequest } = CHECK_FORMS[checkKind];
  const tabs = Object.keys(CHECK_FORMS).map((kind) => ({
    label: formatLabel(kind),
    href: buildPageUrl(["policy"], { try: kind }),
    isCurrent: kind === checkKind,
  }));
  const resultArea = h("div.verdict", { role: "status" }, h("p.muted", "Nothing is paid, run or recorded."));
  const form = renderForm(
    async (values) => setChildren(resultArea, await runCheck(buildRequest(values))),
    renderFields(),
    h("button.primary", "Check"),
  );
  return renderTitledCard({ title: "Try it", toolbar: renderTabs("What to try", tabs) }, form, resultArea);
}

/**
 * Sends `request` to `POST /api/check`.
 * @param {object} request
 * @returns {Promise<HTMLElement>} A notice with the verdict, or with the error if the request failed.
 */
async function runCheck(request) {
  try {
    return renderCheckResult(await postJson("check", request));
  } catch (error) {
    const { message } = /** @type {Error} */ (error);
    return h("p.notice.neutral", h("strong", "The check could not be run. "), capitalizeText(message));
  }
}

/**
 * Renders the verdict of a check as a notice.
 * @param {CheckResult} result
 * @returns {HTMLElement}
 */
function renderCheckResult({ decision, message, code, would_be: enforcedDecision }) {
  return h(
    `p.notice.${getStatusTone(decision)}`,
    h("strong", `${formatLabel(decision)}. `),
    message,
    enforcedDecision && ` Enforced, it would be: ${enforcedDecision}.`,
    code && [" ", h("code", code)],
  );
}

/**
 * Renders the policy's warnings, source, agents and tables.
 * @param {PolicyReport} report
 * @returns {Child}
 */
function renderPolicy({ file, warnings, policy }) {
  const source = file
    ? ["From ", h("code", file)]
    : ["There is no policy file, so the defaults apply. ", h("code", "sentinel init"), " writes one"];
  const signerText = policy.wallet ? "sentinel signs with its own wallet" : "agents sign with their own keys";
  // These are the suggestions for the payment form's Agent field.
  const agentOptions = policy.agents.map(({ name }) => h("option", { value: name }));
  const tableCards = Object.entries(TABLE_TITLES).map(([tableName, title]) =>
    renderTableCard(tableName, title, policy[tableName]),
  );
  return [
    warnings.map((warning) => h("p.notice.warning", capitalizeText(warning), ".")),
    h("p.muted", source, `. The mode is ${policy.mode}, and ${signerText}.`),
    policy.agents.length > 0 && renderAgentsCard(policy.agents),
    h("datalist", { id: "agents" }, agentOptions),
    h("div.masonry", tableCards),
  ];
}

/**
 * Renders the limits of each agent as a table.
 * @param {PolicyTable[]} agents
 * @returns {HTMLElement}
 */
function renderAgentsCard(agents) {
  const rows = agents.map((agent) => Object.entries(agent).map(([key, value]) => renderPolicyValue(key, value)));
  return renderTitledCard({ title: "Agents", toolbar: h("code", "[agents]") }, renderTable(AGENT_COLUMNS, rows));
}

/**
 * Renders the keys and values of the TOML table `tableName`.
 * @param {string} tableName
 * @param {string} title
 * @param {PolicyTable} table
 * @returns {HTMLElement}
 */
function renderTableCard(tableName, title, table) {
  const properties = Object.entries(table).map(([key, value]) => [key, renderPolicyValue(key, value)]);
  return renderTitledCard({ title, toolbar: h("code", `[${tableName}]`) }, renderPropertyList(properties));
}

/**
 * Renders the value of the policy key `key`. A truncated list ends with the count of omitted entries.
 * @param {string} key
 * @param {PolicyValue} value
 * @returns {Child}
 */
function renderPolicyValue(key, value) {
  if (value === null) return h("span.muted", "not set");
  if (typeof value !== "object") return AMOUNT_KEY_PATTERN.test(key) ? formatExactUsd(String(value)) : String(value);
  if (value.count === 0) return h("span.muted", "none");

  const omittedCount = value.count - value.first.length;
  return [renderChips(value.first), omittedCount > 0 && ` and ${omittedCount.toLocaleString("en-US")} more`];
}
